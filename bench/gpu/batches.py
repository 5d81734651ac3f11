"""How close a half-cached ResNet-50 batch comes to the time of running only the rows that missed.

Every batch has 32 cached images and 32 new ones, shuffled together. Making a batch is not timed.
The floor runs the model on the new images alone, already gathered into one tensor.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import servecore as sc
from bench.gpu.resnet import resnet50
from bench.gpu.timing import DEVICE, OURS, ROUNDS
from bench.harness.table import Row, Timing, overhead, speed_up
from bench.harness.timing import interleave, require

HALF = 32
IMAGE = (3, 224, 224)
FLOOR, NO_CACHE = "floor: missed rows alone", "no cache"

Model = Callable[[torch.Tensor], torch.Tensor]


def measure() -> Iterator[Row]:
    known = new_images()
    model, computed = resnet50(known), []

    def shuffled_batch() -> torch.Tensor:
        return torch.cat([known, new_images()])[torch.randperm(2 * HALF, device=DEVICE)]

    with sc.Cache("256MiB", device=DEVICE) as cache, torch.inference_mode():

        @cache.memoize_rows("images", model="resnet50", version=1)
        def classify(images: torch.Tensor) -> torch.Tensor:
            computed.append(len(images))
            logits: torch.Tensor = model(images)
            return logits

        classify(known)
        batch = shuffled_batch()
        require(same_rows(classify(batch), model(batch)), "caching changes no answer")
        rounds = {
            OURS: partial(seconds, classify, shuffled_batch),
            FLOOR: partial(seconds, model, new_images),
            NO_CACHE: partial(seconds, model, shuffled_batch),
        }
        medians = interleave(rounds, ROUNDS)
    require(computed == [HALF] * (ROUNDS + 2), "exactly half of each batch was computed")

    label = f"ResNet-50, fp16, batch of {2 * HALF}, half repeated"
    yield overhead(label, medians[OURS], Timing(FLOOR, medians[FLOOR]), at_most=1.15)
    yield speed_up(label, medians[OURS], Timing(NO_CACHE, medians[NO_CACHE]))


def new_images() -> torch.Tensor:
    return torch.randn(HALF, *IMAGE, dtype=torch.float16, device=DEVICE)


def seconds(model: Model, make_batch: Callable[[], torch.Tensor]) -> float:
    batch, stream = make_batch(), torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    model(batch)
    stream.synchronize()
    return time.perf_counter() - start


def same_rows(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Returns whether each actual row is nearest to the expected row with the same index.

    The rows are not compared exactly, because fp16 rounding varies with the batch size.
    """
    nearest = torch.cdist(actual.double(), expected.double()).argmin(dim=1)
    return nearest.tolist() == list(range(len(expected)))
