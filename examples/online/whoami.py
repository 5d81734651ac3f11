"""An uncached model that tells a connection which worker it has reached."""

import os
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        pid = pb_utils.Tensor("pid", np.array([os.getpid()]))
        return [pb_utils.InferenceResponse([pid]) for _ in requests]
