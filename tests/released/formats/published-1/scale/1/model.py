from pathlib import Path

import triton_python_backend_utils as pb_utils
from safetensors.numpy import load_file


class TritonPythonModel:
    def initialize(self, args):
        self.w = load_file(Path(pb_utils.get_model_dir(), "model.safetensors"))["w"]

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * self.w)])]
