"""A built-in codec refuses children that no encoder would write, quickly and without importing."""

import enum
import random
import sys
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from PIL import Image, PngImagePlugin, TiffImagePlugin

from servecore.values import dtypes, nodes

Access = enum.IntFlag("Access", "READ WRITE")


class Query(pydantic.BaseModel):
    text: str = ""


INDEXED = Image.new("RGB", (2, 2)).convert("P")
VALUES = [{1}, 1j, bytearray(1), range(1), datetime.min, UTC, ZoneInfo("UTC"), Access.READ]
VALUES += [Decimal(1), Fraction(1), UUID(int=1), Path("a"), Query(), pydantic.AnyUrl("a://b")]
VALUES += [INDEXED, INDEXED.palette, Image.new("1", (2, 2)), TiffImagePlugin.IFDRational(1)]
VALUES += [PngImagePlugin.iTXt("a"), np.array([None]), np.zeros(1, "O,i4"), np.zeros(1, "O,i4")[0]]
VALUES += [np.array(["a"], np.dtypes.StringDType()), np.rec.array([(1,)]), np.dtype("f4")]
HOSTILE = [None, -1, 0, 2**31 - 1, 2**40, 2**70_000, 1e308, "", "os", b"", b"O", [], {}, ()]
HOSTILE += [range(2**60), (2**40,), (2**30, 0), (0, 2**30), Decimal("1E+999999999"), np.ones(2)]


def damage(rng, value):
    """Replace one value, at any depth."""
    if type(value) in (tuple, list) and value and rng.random() < 0.8:
        at = rng.randrange(len(value))
        return type(value)([*value[:at], damage(rng, value[at]), *value[at + 1 :]])
    if type(value) is dict and value and rng.random() < 0.8:
        name = rng.choice(list(value))
        return value | {name: damage(rng, value[name])}
    return rng.choice(HOSTILE)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_damaged_children_exhaust_no_memory_and_import_nothing(value):
    name, children, _ = nodes.split(value)
    rebuild, rng, refused = nodes.resolve(name).rebuild, random.Random(name), 0
    rebuild(children)
    modules = set(sys.modules)
    for _ in range(300):
        at = rng.randrange(len(children))
        try:
            rebuild((*children[:at], damage(rng, children[at]), *children[at + 1 :]))
        except (MemoryError, SystemError):
            raise
        except Exception:
            refused += 1
    assert set(sys.modules) == modules
    assert refused or type(value) in (pydantic.AnyUrl, TiffImagePlugin.IFDRational)


@pytest.mark.parametrize("key", ["../../etc/passwd", "/etc/localtime", "os/path", "tzdata.zi"])
def test_zone_is_never_read_from_a_file_that_the_bytes_choose(key):
    with pytest.raises(ValueError, match="unknown time zone"):
        nodes.resolve(b"zoneinfo.ZoneInfo").rebuild((key,))


def test_set_whose_hashes_collide_is_refused():
    with pytest.raises(ValueError, match="same hash"):
        nodes.resolve(b"builtins.set").rebuild(([n * sys.hash_info.modulus for n in range(999)],))


def test_flag_does_not_keep_a_huge_value():
    with pytest.raises(ValueError, match="too many bits"):
        nodes.resolve(nodes.split(Access.READ)[0]).rebuild((2**70_000, None))
    assert 2**70_000 not in Access._value2member_map_


@pytest.mark.parametrize(
    "name",
    [
        b'[[["a","O",0,null]],8,false,false]',
        b'[[["a",[[["b","O",0,null]],8,false,false],0,null]],8,false,false]',
        b'[[["a",["O",[2]],0,null]],16,false,false]',
        b'[[["a","<i4",2147483646,null]],8,false,false]',
        b'[[["a","<i4",-4,null]],8,false,false]',
        b'["<i4",[2]]',
    ],
)
def test_dtype_never_reads_pointers_or_past_its_element(name):
    with pytest.raises(ValueError, match=r"objects cannot|outside its element|not a field"):
        dtypes.parse(name)
