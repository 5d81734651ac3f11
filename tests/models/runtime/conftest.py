"""A Python model that records its batches, for the tests of scheduling."""

import numpy as np
import pytest
from waiting import eventually

# Doubles x. It raises for a batch that has 13, and returns an error for a request that has 14.
DOUBLING_MODEL = """
import triton_python_backend_utils as pb
from model_probe import probe


class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]

    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
        probe.batches.append((self.name, [x[:, 0].tolist() for x in inputs]))
        probe(f"infer {self.name}")
        if any(13 in x for x in inputs):
            raise KeyError(13)
        return [
            pb.InferenceResponse(error=pb.TritonError("fourteen"))
            if 14 in x
            else pb.InferenceResponse([pb.Tensor("y", 2 * x)])
            for x in inputs
        ]
"""


class Batched:
    """A repository whose model "m" takes batches of up to four rows."""

    def __init__(self, folder, probe, cache, threads):
        self._folder, self._probe, self._cache, self._threads = folder, probe, cache, threads
        probe.batches = []

    def add(self, name, config):
        self._folder.configure(name, f"max_batch_size: 4 {config}")
        self._folder.write(f"{name}/1/model.py", DOUBLING_MODEL)

    def open(self, config, **options):
        self.add("m", config)
        self.repo = self._folder.open(**{"cache": self._cache, **options})
        assert self.repo.failures() == {}
        return self.repo

    def batches(self, name="m"):
        """Each batch's requests, as the numbers in their rows."""
        return [requests for model, requests in self._probe.batches if model == name]

    @staticmethod
    def inputs(*numbers, width=1):
        return {"x": np.float32([[number] * width for number in numbers])}

    def infer(self, *numbers, name="m", width=1, **options):
        outputs = self.repo.infer(name, self.inputs(*numbers, width=width), **options)
        return outputs["y"][:, 0].tolist()

    def occupy(self, name="m"):
        """Keep an instance busy with the row 0 until the returned pause is resumed."""
        pause = self._probe.pause_at(f"infer {name}")
        self._threads.start(self.infer, 0, name=name)
        pause.wait_until_reached()
        return pause

    def pending(self, name="m"):
        return self.repo.stats()[name, 1].pending

    def queue(self, *numbers, at="m", **options):
        """Start a request, and return its future once it waits at the model `at`."""
        before = self.pending(at)
        call = self._threads.start(self.infer, *numbers, **options)
        eventually(lambda: self.pending(at) > before)
        return call


@pytest.fixture
def batched(folder, probe, cache, threads):
    return Batched(folder, probe, cache, threads)
