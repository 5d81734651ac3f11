"""Averages each text's token vectors, ignoring padding, and scales the mean to length 1."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._pool(request) for request in requests]

    def _pool(self, request: Any) -> Any:
        tokens = pb_utils.get_input_tensor_by_name(request, "tokens").as_numpy()
        mask = pb_utils.get_input_tensor_by_name(request, "mask").as_numpy()
        sums = np.einsum("btd,bt->bd", tokens, mask.astype(np.float32))
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return pb_utils.InferenceResponse([pb_utils.Tensor("vector", sums)])
