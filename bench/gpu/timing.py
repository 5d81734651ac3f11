"""Timing on a GPU, where a call returns before its work is done."""

from collections.abc import Mapping
from typing import Any

import torch

from bench.harness.timing import Snippet, interleave

DEVICE = "cuda:0"
OURS = "ours"
ROUNDS = 51  # Fewer than on the host: a peer's round at 64 MiB is slow.


def compare(snippets: Mapping[str, Snippet], requests: list[Any]) -> dict[str, float]:
    """Returns each snippet's median seconds from a request until its answer is in GPU memory."""
    wait = {"wait": torch.cuda.current_stream().synchronize}
    rounds = {
        name: Snippet(f"{snippet.code}\nwait()", snippet.names | wait).round(requests)
        for name, snippet in snippets.items()
    }
    return interleave(rounds, ROUNDS)


def random_tensor(size: int) -> torch.Tensor:
    """Returns `size` bytes of float32."""
    return torch.rand(size // 4, device=DEVICE)
