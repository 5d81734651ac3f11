"""The model that is served: an item's score is its row of the table times the dense weights."""

from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from safetensors.numpy import load_file


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        weights = load_file(Path(__file__).with_name("model.safetensors"))
        self.rows = dict(zip(weights["items.ids"], weights["items"], strict=True))
        self.w = weights["w"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._score(request) for request in requests]

    def _score(self, request: Any) -> Any:
        ids = pb_utils.get_input_tensor_by_name(request, "ids").as_numpy()
        rows = np.array([self.rows.get(item, np.zeros_like(self.w)) for item in ids])
        return pb_utils.InferenceResponse([pb_utils.Tensor("scores", (rows * self.w).sum(axis=1))])
