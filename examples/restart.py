"""Embeds lines with a cache on the disk, and then again in a second process."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import servecore as sc
from batches import BATCH_SIZE
from minilm import NAME, Embeddings, MiniLM

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Outcome:
    seconds: float
    lines_computed: int
    fingerprint: str  # of all the embeddings


def embed_all(model: MiniLM, lines: list[str], folder: str) -> Outcome:
    started = time.perf_counter()
    with sc.Cache("64MiB", disk=sc.Disk(folder, size="1GiB")) as cache:

        @cache.memoize_rows("texts", version=NAME)
        def embed(texts: list[str]) -> Embeddings:
            return model.embed(texts)

        starts = range(0, len(lines), BATCH_SIZE)
        vectors = np.concatenate([embed(lines[start : start + BATCH_SIZE]) for start in starts])
    seconds = time.perf_counter() - started
    return Outcome(seconds, embed.cache_info().misses, sc.fingerprint(vectors))


def compare(model: MiniLM, lines: list[str]) -> tuple[Outcome, Outcome]:
    """Returns the outcome in this process, and then in a new one."""
    with tempfile.TemporaryDirectory() as folder:
        first = embed_all(model, lines, folder)
        # A function's module is part of its identity, so the child imports this file too.
        command = [sys.executable, "-c", "import restart; restart.main()", folder]
        printed = subprocess.check_output(command, input=json.dumps(lines), text=True, cwd=HERE)
    return first, Outcome(**json.loads(printed))


def main() -> None:
    """The second process. Its argument is the folder, and its input is the lines."""
    print(json.dumps(asdict(embed_all(MiniLM(), json.load(sys.stdin), sys.argv[1]))))
