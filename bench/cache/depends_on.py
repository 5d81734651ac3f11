"""What checking `depends_on=` adds to a hit, against the same hit with `version=`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

import servecore as sc
from bench.harness.table import MIB, Row, Timing, duration
from bench.harness.timing import Snippet, compare, require


def measure() -> Iterator[Row]:
    features = np.random.default_rng(0).normal(size=(500, 20))
    labels = features[:, 0] * features[:, 1] > 0
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    yield hit("only the code", [])
    yield hit("a file", [Path(__file__)])
    yield hit("a 1 MiB array", [np.ones(MIB, np.uint8)])
    yield hit("logistic regression", [LogisticRegression().fit(features, labels)])
    yield hit("a 100-tree forest", [RandomForestClassifier(100).fit(features, labels)])
    yield hit("a 300-tree XGBoost", [XGBClassifier(n_estimators=300).fit(features, labels)])
    yield hit("MiniLM's tokenizer", [encoder.tokenizer])
    yield hit("MiniLM with its tokenizer", [encoder])


def answer(text: str) -> int:
    return len(text)


def hit(label: str, depends_on: list[object]) -> Row:
    with sc.Cache("1MiB") as cache:
        functions = {
            "depends_on=": cache.memoize(depends_on=depends_on)(answer),
            "version=": cache.memoize(version=1)(answer),
        }
        snippets = {
            name: Snippet("answer = function(request)", {"function": function})
            for name, function in functions.items()
        }
        require(all(each.answer("text") == 4 for each in snippets.values()), "answers are right")
        medians = compare(snippets, ["text"])
        require(functions["depends_on="].cache_info().misses == 1, "every timed call was a hit")
    ours, floor = medians["depends_on="], Timing("ours, version=", medians["version="])
    added = f"+{duration(ours - floor.seconds)}"
    return Row(f"hit, depends on {label}", duration(ours), str(floor), added)
