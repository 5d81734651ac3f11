"""The latency of a frame in which every row hits, against the model that it saves.

The frame has 256 rows and 20 columns: 10 of floats, 4 of integers, 3 of strings and 3 of
categories. The model is `predict_proba` of an XGBoost classifier with 300 trees of the default
depth, on one thread or on all, whichever is faster. XGBoost reads no strings, so it is given a
frame in which they are already categories, and that is not timed. The hand-written caches are dicts
whose keys come from `itertuples`, or from zipping the columns. They leave out the columns' names
and dtypes, and do not check for a miss.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xgboost

import servecore as sc
from bench.cache.contenders import CACHE_SIZE
from bench.harness.table import Row, speed_up
from bench.harness.timing import Snippet, fastest, interleave, require

ROWS, TRAINING_ROWS, TREES = 256, 4000, 300
STRINGS = ["city", "device", "referrer"]
CATEGORIES = ["plan", "channel", "segment"]

MODELS = {"XGBoost, one thread": 1, "XGBoost, all threads": -1}
BY_HAND = {
    "dict + itertuples": "frame.itertuples(index=False, name=None)",
    "dict + zip of columns": "zip(*[column.tolist() for _, column in frame.items()])",
}


def measure() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    table = customers(rng)
    features = table.astype(dict.fromkeys(STRINGS, "category"))
    signal = table["float0"] * table["float1"] + table["plan"].cat.codes % 2
    labels = signal + rng.normal(size=TRAINING_ROWS) > 0.5
    model = xgboost.XGBClassifier(n_estimators=TREES, n_jobs=1, enable_categorical=True)
    model.fit(features, labels)

    # The caches are filled from the first rows, and then asked for them in a different order.
    order = rng.permutation(ROWS)
    stored, frame = table[:ROWS], table.take(order)
    answers = model.predict_proba(features[:ROWS])
    known = dict(zip(stored.itertuples(index=False, name=None), answers, strict=True))
    peers = {}
    for name, threads in MODELS.items():
        run = copy.deepcopy(model).set_params(n_jobs=threads).predict_proba
        peers[name] = Snippet("answer = run(X)", {"run": run, "X": features.take(order)})
    names = {"np": np, "known": known, "frame": frame}
    for name, keys in BY_HAND.items():
        peers[name] = Snippet(f"answer = np.array([known[row] for row in {keys}])", names)
    arrow = pa.Table.from_pandas(stored, preserve_index=False)
    as_polars = pl.from_pandas(stored)
    snippets = peers | {
        "pandas": ours(stored, answers, frame),
        "polars": ours(as_polars, answers, as_polars[order]),
        "Arrow": ours(arrow, answers, arrow.take(order)),
    }
    for name, snippet in snippets.items():
        require(np.array_equal(snippet.answer(None), answers[order]), f"{name} is correct")

    medians = interleave({name: s.round([None]) for name, s in snippets.items()}, rounds=101)
    for library in ("pandas", "polars", "Arrow"):
        label = f"{ROWS} rows of 20 columns, {library}, all hits"
        yield speed_up(label, medians[library], fastest(medians, MODELS), at_least=5)
        for name in BY_HAND if library == "pandas" else ():
            yield speed_up(label, medians[library], fastest(medians, [name]))


def customers(rng: np.random.Generator) -> Any:
    def words(name: str, count: int) -> list[str]:
        return [f"{name}-{number:04}" for number in rng.integers(count, size=TRAINING_ROWS)]

    return pd.DataFrame(
        {f"float{n}": rng.normal(size=TRAINING_ROWS) for n in range(10)}
        | {f"int{n}": rng.integers(1000, size=TRAINING_ROWS) for n in range(4)}
        | {name: words(name, 50) for name in STRINGS}
        | {name: pd.Categorical(words(name, 12)) for name in CATEGORIES}
    )


def ours(stored: Any, answers: Any, frame: Any) -> Snippet:
    unanswered = [answers]

    @sc.Cache(CACHE_SIZE).memoize_rows("frame", model="m", version=1)
    def predict(frame: Any) -> Any:
        require(unanswered, "memoize_rows computes each row once")
        return unanswered.pop()

    predict(stored)
    return Snippet("answer = predict(frame)", {"predict": predict, "frame": frame})
