"""One trainer: `trainer.py RANK REPOSITORY SHARD...`. It trains and publishes until stopped."""

import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from servecore import ps

HERE = Path(__file__).parent
ITEMS, DIM, BATCH = 1000, 8, 64
PUBLISH_SECONDS = 3


def true_scores(ids: ArrayLike) -> NDArray[np.float32]:
    """The function that the model learns."""
    return np.sin(np.asarray(ids, np.float32))


def train(rank: int, repository: str, shards: list[str]) -> None:
    random = np.random.default_rng(rank)
    with ps.Client(shards, rank=rank) as trainer:
        items = trainer.table("items", dim=DIM, optimizer=ps.SGD(0.05))
        dense = trainer.dense("w", init=np.full(DIM, 0.5, np.float32), optimizer=ps.SGD(1e-4))
        # Both trainers publish, at staggered times, so new versions keep coming if one dies.
        due = time.monotonic() + PUBLISH_SECONDS * rank / trainer.trainers
        while True:
            time.sleep(0.02)  # Stands in for waiting for new training data.
            ids = random.integers(ITEMS, size=BATCH)
            rows, w = items.pull(ids), dense.pull()
            errors = rows @ w - true_scores(ids)
            items.push(ids, np.outer(errors, w))
            dense.push(errors @ rows)
            step = trainer.step()
            if time.monotonic() >= due:
                files, config = {"model.py": HERE / "ranker.py"}, HERE / "config.pbtxt"
                version = trainer.publish(repository, "ranker", files=files, config=config)
                print(f"  trainer {rank} published step {step} as version {version}", flush=True)
                due = time.monotonic() + PUBLISH_SECONDS


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
