"""The models that every server runs. Each takes a batch of rows, and returns float32 rows.

The environment variable BENCH_MODEL names the model, and BENCH_FOLDER a folder for this one server.
A model's libraries are imported when it loads, since a server is started for each trial of tuning.
"""

import os
import pickle
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PACKAGES = ("huggingface-hub", "onnxruntime", "scikit-learn", "tokenizers")
SLEEP_SECONDS = 0.005
FOREST_FILE = "forest.pickle"

Rows = NDArray[Any]  # Floats, or one UTF-8 `bytes` object in each row.
Model = Callable[[Rows], Rows]


def sleep(folder: Path) -> Model:
    """Stands in for an accelerator, on which a batch takes as long as one row."""

    def predict(rows: Rows) -> Rows:
        time.sleep(SLEEP_SECONDS)
        return rows * 2

    return predict


def forest(folder: Path) -> Model:
    classifier = pickle.loads((folder / FOREST_FILE).read_bytes())
    return lambda rows: classifier.predict_proba(rows).astype(np.float32)


def minilm(folder: Path) -> Model:
    from minilm import MiniLM

    model = MiniLM()
    return lambda rows: model.embed([text.decode() for text in rows.ravel()])


MODELS = {"sleep": sleep, "forest": forest, "minilm": minilm}


class Instance:
    """One copy of the model in a server. It leaves a file to show that it has loaded."""

    def __init__(self) -> None:
        self._name, folder = os.environ["BENCH_MODEL"], Path(os.environ["BENCH_FOLDER"])
        self._model = MODELS[self._name](folder)
        (folder / f"{uuid.uuid4()}.loaded").touch()

    def run(self, requests: list[Rows]) -> list[Rows]:
        """Runs the rows of all the requests as one batch, and returns each request's answer."""
        joined, answers, start = self._model(np.concatenate(requests)), [], 0
        for rows in requests:
            answers.append(joined[start : start + len(rows)])
            start += len(rows)
        return answers

    def run_raw(self, bodies: list[bytes]) -> list[bytes]:
        """The same for raw bodies, each of which is one row of floats, or a text on each line."""
        if self._name == "minilm":
            requests = [np.array(body.split(b"\n"), object) for body in bodies]
        else:
            requests = [np.frombuffer(body, np.float32)[None] for body in bodies]
        return [answer.tobytes() for answer in self.run(requests)]
