"""The cost of caching CUDA tensors, compared with the usual method and with the GPU's limits."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Iterator

from bench.harness.table import Row

PARTS = ("digest", "hits", "batches", "jax_hits")


def measure() -> Iterator[Row]:
    card = card_name()
    for part in PARTS:  # imported late, since each needs PyTorch
        for row in importlib.import_module(f"{__name__}.{part}").measure():
            yield dataclasses.replace(row, measure=f"{card}: {row.measure}")


def card_name() -> str:
    if importlib.util.find_spec("torch") is None:
        raise SystemExit("the gpu benchmark needs PyTorch. Install it with: pip install torch")
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(
            f"the gpu benchmark needs a CUDA GPU, and PyTorch {torch.__version__} sees none"
        )
    return torch.cuda.get_device_name(0)
