"""Valid encodings of every kind of value and row. The fuzzer mutates them."""

import collections
import dataclasses
import enum
import struct
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import pydantic
import torch
from PIL import Image, PngImagePlugin, TiffImagePlugin

import servecore as sc
from servecore import _core
from servecore.cache.memoize.rows.layout import flatten

ROWS = 2

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Scored:
    scores: object
    label: object


@sc.register_node
class Colour(enum.Enum):
    RED = 1


Access = enum.IntFlag("Access", "READ WRITE")


class Query(pydantic.BaseModel, extra="allow"):
    url: pydantic.HttpUrl
    token: pydantic.SecretStr
    when: pydantic.AwareDatetime
    _user: str = "a"


class Box:
    def __init__(self, content):
        self.content = content


sc.register_node(Box, lambda box: box.content, Box)


def split(flat):
    """Return an encoding's head and body."""
    end = 8 + struct.unpack_from("<Q", flat)[0]
    return flat[8:end], flat[end + -end % 64 :]


def join(head, body):
    return struct.pack("<Q", len(head)) + head + bytes(-(8 + len(head)) % 64) + body


def _tensors():
    dtypes = [*"?bBhHiIlLefdgFDG", ">i4", "U3", "S5", "V4", "M8[ns]", "m8[2s]", ml_dtypes.bfloat16]
    for dtype in dtypes:
        yield np.zeros((ROWS, 3), dtype)
    for shape in [(ROWS,), (ROWS, 0, 5), (ROWS, 1, 2, 1, 3), (ROWS,) + (1,) * 63, (ROWS, 300)]:
        yield np.ones(shape, np.float32)
        yield torch.ones(shape)
    for dtype in [torch.bool, torch.int64, torch.bfloat16, torch.complex64]:
        yield torch.ones((ROWS, 3), dtype=dtype)


def _built_in_nodes():
    yield from [{1, "a", (2,)}, frozenset("ab"), 1j, bytearray(b"ab"), range(1, 9, 2), Access(3)]
    yield from [date.min, time(1, tzinfo=UTC), timedelta.max, timezone(timedelta(hours=1), "CET")]
    yield datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))
    yield from [Decimal("1.5E+9"), Fraction(1, 3), UUID(int=1), Path("a"), PureWindowsPath("C:/a")]
    yield Query(url="https://example.com", token="a", when="2024-01-01T00:00Z", extra=1)
    for mode in ["1", "P", "RGBA", "I;16"]:
        image = Image.new("L", (3, 2)).convert(mode)
        image.info.update(dpi=TiffImagePlugin.IFDRational(1, 2), text=PngImagePlugin.iTXt("a"))
        yield image
    nested = np.dtype(
        [(("title", "a"), "i1"), ("b", [("c", ">f4", (2,)), ("d", "U2")])], align=True
    )
    for array in [np.zeros(2, nested), np.array([(1, [2])], "i4,O")]:
        yield from [array, array[0], array.view(np.recarray)]
    yield np.array([None, {1}, Decimal(1)], object)


def _trees():
    yield from _built_in_nodes()
    yield from [None, True, False, 0, -(2**63), 2**200, -(16**1500), 1.5, [], (), {}]
    yield from ["", "text", "é\ud800" * 300, b"", b"raw", bytes(2000)]
    yield from [np.float32(1), np.clongdouble(1), np.datetime64(1, "s"), np.void(b"ab")]
    yield from [np.str_("a"), np.bytes_(b"a"), ml_dtypes.bfloat16(1), np.array(3), torch.tensor(3)]
    yield from [Pair(1, np.ones(2)), Scored(np.ones(2), "cat"), Colour.RED, Box([1, Box(None)])]
    yield from [np.array([["a", b"b"]], object), torch.nn.Parameter(torch.ones(2))]
    yield np.array(["a", "é" * 20], np.dtypes.StringDType())
    yield collections.OrderedDict(a=1)
    yield {"a": np.ones(3), "é": np.ones((2, 0)), "k" * 70: [1], 2: None, (1, b"x"): {"b": "c"}}
    nested = None
    for _ in range(60):
        nested = [nested]
    yield nested


def _with_device_part(value):
    """Return an encoding that claims to have data on a GPU. Checking its lengths needs no GPU."""
    return join(b"\x81" + value + struct.pack("<Q", 64), bytes(64))


def values():
    tensors = list(_tensors())
    trees = [*_trees(), *tensors, *({"x": tensor} for tensor in tensors)]
    device_values = [b"\x00", b"\x0f\xff\x04name\x01\x10"]
    return [*map(_core.encode, trees), *map(_with_device_part, device_values)]


def rows():
    array, items = np.ones((ROWS, 4)), ["a", "b"]
    outputs = [*_tensors(), *([tree] * ROWS for tree in _trees())]
    outputs += [(array, items), {"a": array, "b": None, "c": (torch.ones(ROWS), array)}]
    outputs += [Pair(array, array), Scored(array, items), np.array(items, object)]
    outputs += [np.array(items, np.dtypes.StringDType()), np.zeros(ROWS, "i1,f4")]
    return [_core.ComputedRows(*flatten(output), ROWS).flat(0) for output in outputs]
