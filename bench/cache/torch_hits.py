"""The latency of a copying hit when requests and responses are PyTorch tensors.

The method is that of the `hits` benchmark. Peers hash `tensor.numpy()`, store NumPy arrays and
return `torch.from_numpy(array.copy())`, which at these sizes is faster than `tensor.clone()`.
"""

from collections.abc import Iterator

import torch

from bench.cache import contenders
from bench.cache.contenders import OURS
from bench.harness.table import KIB, Row, speed_up
from bench.harness.timing import compare, fastest
from bench.harness.workloads import (
    IMAGE_BYTES,
    IMAGE_LABEL,
    LOGITS_BYTES,
    Tensors,
    Workload,
    random_workload,
)

TORCH = contenders.Library(
    input_as_array="request[name].numpy()",
    copied_output="from_numpy(stored[name].copy())",
    names={"from_numpy": torch.from_numpy},
)


def measure() -> Iterator[Row]:
    yield hit("1 KiB", random_workload(KIB, KIB))
    yield hit(IMAGE_LABEL, random_workload(IMAGE_BYTES, LOGITS_BYTES))


def hit(label: str, arrays: Workload) -> Row:
    workload = Workload(as_torch(arrays.requests), as_torch(arrays.responses))
    peers = contenders.peers(workload, library=TORCH)
    medians = compare({OURS: contenders.ours(workload)} | peers, workload.requests)
    return speed_up(f"hit, {label}, PyTorch", medians[OURS], fastest(medians, peers))


def as_torch(trees: list[Tensors]) -> list[Tensors]:
    return [{name: torch.tensor(array) for name, array in tree.items()} for tree in trees]
