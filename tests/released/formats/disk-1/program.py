"""The program that wrote the folder `cache`, on Python 3.11. It must go on finding every entry.

Each function in PARTS takes a cache, and returns pairs of an answer and what that answer must be.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import uuid
import zoneinfo

import numpy as np

import servecore as sc

HERE = pathlib.Path(__file__).parent
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Point:
    x: int
    y: float


class Colour(enum.Enum):
    RED = 1


class Mode(enum.Flag):
    READ, WRITE = 1, 2


@dataclasses.dataclass
class Box:
    item: object


def echo_each(cache, values):
    """Each value is a request and its own response."""
    for value in values:
        yield cache.get_or_compute(cache.key(value, model="echo", version=1), lambda: value), value


def plain_values(cache):
    for cls in (Pair, Point, Colour, Mode):
        sc.register_node(cls)
    sc.register_node(Box, lambda box: [box.item], lambda items: Box(*items))
    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
    return echo_each(cache, [
        None, True, False, 0, -(2**63), 2**100, 1.5, -0.0, float("nan"), 1 + 2j, "", "café \ud800",
        "long " * 400, b"\0bytes", bytes(range(256)) * 80, bytearray(b"ab"), range(1, 9, 2),
        [1, [2]], (1, (2,)), {"b": 1, "a": {2: 3, 1: 4}}, collections.OrderedDict(b=1, a=2),
        {1, 2}, frozenset([3]), Pair(1, 2), Point(1, 2.0), Box("boxed"), Colour.RED,
        Mode.READ | Mode.WRITE, decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5),
        pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/d"), moment, moment.date(), moment.time(),
        moment.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris")), datetime.timedelta(1, 2, 3),
        datetime.timezone(datetime.timedelta(hours=2)),
    ])


def numpy_values(cache):
    import ml_dtypes

    numbers = [*"?bBhHiIlLefdFD", ">f4", "M8[s]", "m8[ms]", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    records = np.array([(1, 2.0)], [("a", "i4"), ("b", "f8")])
    return echo_each(cache, [
        *(np.arange(6).reshape(2, 3).astype(dtype) for dtype in numbers),
        np.arange(3000, dtype="f4"), np.arange(12).reshape(3, 4).T, np.zeros((0, 2)), np.array(5),
        np.float32(1.5), np.datetime64("2020-01-02"), np.array(["a", "bc"]), np.array([b"a", b"bc"]),
        np.array(["a", "é"], "T"), np.array([1, "a", None], object), records,
        records.view(np.recarray), np.dtype("f2"),
    ])


def tensors(cache):
    import jax.numpy as jnp
    import torch

    return echo_each(cache, [
        torch.arange(6).reshape(2, 3), torch.ones(600, dtype=torch.bfloat16),
        torch.nn.Parameter(torch.ones(2), requires_grad=False), jnp.arange(3, dtype="int32"),
    ])


def tables(cache):
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import scipy.sparse

    columns = {"n": np.int64([1, 2]), "x": np.float32([0.5, 1.5])}
    frame = pd.DataFrame(columns, columns=pd.Index(["n", "x"], dtype=object))
    return echo_each(cache, [
        frame, pd.Series([1, None], dtype="Int32", name="s"), pd.Index(np.int64([3, 1])),
        pd.Series(pd.Categorical(np.int64([1, 2, 1]))), pd.Timestamp(5, unit="ns"),
        pl.DataFrame(columns | {"s": ["a", None]}), pl.Series("s", [1.5, None]),
        pa.table(columns), pa.record_batch(columns), pa.array(["a", None]), pa.chunked_array([[1], [2]]),
        scipy.sparse.csr_matrix(np.eye(2)), scipy.sparse.coo_array(np.eye(2)),
    ])


def objects(cache):
    import PIL.Image
    import pydantic

    query = pydantic.create_model("Query", text=(str, ...), __module__=__name__)
    sc.register_node(query)
    return echo_each(cache, [PIL.Image.new("RGB", (3, 2), (1, 2, 3)), query(text="hello")])


def model_values(cache):
    import torch
    from langchain_core.documents import Document
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    for cls in (Document, BaseModelOutput):
        sc.register_node(cls)
    return echo_each(cache, [
        BatchEncoding({"input_ids": np.int64([[1, 2]])}), Document("text", metadata={"page": 1}),
        BaseModelOutput(last_hidden_state=torch.ones(1, 2)),
    ])


def scale(x, factor=2, *rest, note=None, **options):
    return x * factor


def lengths(texts, unit):
    return {"length": np.int64([len(text) * unit for text in texts]), "text": list(texts)}


def per_token(ids, mask):
    return ids * 2


def totals(frame):
    return (frame["n"] + frame["x"]).to_numpy()


def letters(text):
    yield from text


def functions(cache):
    import pandas as pd

    memoized = cache.memoize(version="v1", ignore="note", ttl=100 * 365 * 86400)(scale)
    yield memoized(3, note="any"), 6
    yield memoized(3, 4, 5, flag=True), 12
    yield cache.memoize(model="m", version=2, key=lambda x: x)(scale)(5), 10
    yield list(cache.memoize(version=1)(letters)("ab")), ["a", "b"]
    yield cache.memoize_rows("texts", version=1)(lengths)(["a", "bb"], 3), lengths(["a", "bb"], 3)
    ids = np.int64([[1, 2, 0], [3, 0, 0]])
    yield cache.memoize_rows("ids", mask="mask", version=1)(per_token)(ids, np.sign(ids)), ids * 2
    frame = pd.DataFrame(np.float64([[1, 2], [3, 4]]), columns=pd.Index(["n", "x"], dtype=object))
    yield cache.memoize_rows("frame", version=1)(totals)(frame), np.float64([3, 7])
    contents = sc.fingerprint({"w": np.arange(4.0)}, "text", HERE / "models")
    yield cache.memoize(version=contents)(scale)(7), 14


def repository(cache):
    with sc.Repository(HERE / "models", cache=cache) as repo:
        for name, parameters in (("scale", None), ("scale", {"k": 1}), ("chain", None)):
            yield repo.infer(name, {"x": np.float32([1, 2])}, parameters=parameters)["y"], np.float32([2, 4])


class Estimator:
    def __init__(self):
        self.coef_ = np.float64([1, 2])

    def get_params(self, deep=True):
        return {}

    def fit(self, x, y):
        return self

    def predict(self, x):
        return x @ self.coef_


def fingerprinted_code(cache):
    """These keys have bytecode in them, and the versions of NumPy and PyTorch, which were "pinned"."""
    import torch

    weights, layer = np.arange(3.0), torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(2)

    @cache.memoize(depends_on=[weights, layer])
    def predict(x):
        sc.fingerprint(x)  # naming servecore must not tie the key to its version
        return scale(x) + weights[1]

    yield predict(1), np.float64(3)
    yield cache.wrap(Estimator()).predict(np.float64([[1, 1], [2, 0]])), np.float64([3, 2])


PARTS = [plain_values, numpy_values, tensors, tables, objects, model_values, functions, repository, fingerprinted_code]
