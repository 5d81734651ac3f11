"""Publishes new weights for a Python model while four clients keep calling it through the cache.

The repository finds each version by polling. Every answer is checked against the weights of the
version that gave it. Exits with 1 if a request fails or an answer is stale.
"""

import argparse
import collections
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import servecore as sc

CLIENTS = 4
ITEMS = 64
POLL_SECONDS = 0.05
SWAP_DEADLINE_SECONDS = 60

CONFIG = """
backend: "python"
input { name: "ids" data_type: TYPE_INT64 dims: -1 }
output { name: "scores" data_type: TYPE_FP32 dims: -1 }
response_cache { enable: true }
"""

MODEL = """
from pathlib import Path

import triton_python_backend_utils as pb_utils
from safetensors.numpy import load_file


class TritonPythonModel:
    def initialize(self, args):
        self.scores = load_file(Path(__file__).with_name("model.safetensors"))["scores"]

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        ids = pb_utils.get_input_tensor_by_name(request, "ids").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("scores", self.scores[ids])])
"""


def train(version: int) -> NDArray[np.float32]:
    """Stands in for training. Each version has different scores, which a client can recompute."""
    return np.random.default_rng(version).random(ITEMS, np.float32)


def publish(root: Path, source: Path, version: int) -> None:
    weights = {"scores": train(version)}
    sc.publish(root, "ranker", weights, files={"model.py": source}, keep=2)


def call_until(
    stop: threading.Event, repo: sc.Repository, seed: int, versions_hit: set[int]
) -> collections.Counter[str]:
    """Runs one client and counts its requests. Going back to an older version counts as stale."""
    counts: collections.Counter[str] = collections.Counter()
    random, newest = np.random.default_rng(seed), 0
    while not stop.wait(0.001):
        ids = random.integers(ITEMS, size=1)
        counts["requests"] += 1
        try:
            result = repo.infer("ranker", {"ids": ids})
        except sc.Error as error:
            print(f"error: {error}", file=sys.stderr)
            counts["failed"] += 1
            continue
        right = np.array_equal(result["scores"], train(result.version)[ids])
        counts["stale"] += not right or result.version < newest
        counts["cached"] += result.cached
        newest = max(newest, result.version)
        if result.cached:
            versions_hit.add(result.version)
    return counts


def wait_for_hit(repo: sc.Repository, version: int, versions_hit: set[int]) -> None:
    """Waits until some client has had a cached answer from `version`."""
    started = time.monotonic()
    while version not in versions_hit:
        if time.monotonic() > started + SWAP_DEADLINE_SECONDS:
            raise TimeoutError(f"version {version} has had no hit: {repo.states('ranker')}")
        time.sleep(0.005)
    print(f"Version {version} is serving, {time.monotonic() - started:.2f} s after publishing.")


def swap_under_traffic(directory: Path, swaps: int) -> collections.Counter[str]:
    root, source, stop = directory / "models", directory / "model.py", threading.Event()
    source.write_text(MODEL)
    publish(root, source, 1)
    (root / "ranker/config.pbtxt").write_text(CONFIG)
    with (
        sc.Cache("16MiB") as cache,
        sc.Repository(root, cache=cache, control="poll", poll_seconds=POLL_SECONDS) as repo,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        versions_hit: set[int] = set()
        clients = [
            pool.submit(call_until, stop, repo, seed, versions_hit) for seed in range(CLIENTS)
        ]
        try:
            for version in range(2, 2 + swaps):
                publish(root, source, version)
                wait_for_hit(repo, version, versions_hit)
        finally:
            stop.set()
        return sum((client.result() for client in clients), collections.Counter())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=10, help="(default: %(default)s)")
    swaps = parser.parse_args().swaps
    with tempfile.TemporaryDirectory() as directory:
        counts = swap_under_traffic(Path(directory), swaps)
    print(", ".join(f"{counts[what]} {what}" for what in ("requests", "cached", "failed", "stale")))
    return 1 if counts["failed"] or counts["stale"] else 0


if __name__ == "__main__":
    sys.exit(main())
