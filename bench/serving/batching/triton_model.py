"""The `model.py` that both servecore and Triton load."""

from typing import Any

import triton_python_backend_utils as pb_utils

from bench.serving.batching.models import Instance


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._instance = Instance()

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = [pb_utils.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        answers = self._instance.run(rows)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", each)]) for each in answers]
