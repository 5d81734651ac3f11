"""The standard library's values come back exactly, and lookalikes have different keys."""

import decimal
import enum
import itertools
import os
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from children import isolated

import servecore as sc
from servecore import _core

HOUR, PARIS = timedelta(hours=1), ZoneInfo("Europe/Paris")
Level = enum.IntEnum("Level", "LOW HIGH")
Rank = enum.IntEnum("Rank", "LOW HIGH")
Mode = enum.StrEnum("Mode", "low")
Access = enum.IntFlag("Access", "READ WRITE")
Odd = enum.Enum("Odd", {"OBJECT": object(), "OTHER": object(), "NAN": float("nan"), "LIST": [1]})

# The values of a group are equal, or print alike, or hold the same numbers.
LOOKALIKES = {
    "one": [1, 1.0, 1 + 0j, complex(1, -0.0), Decimal(1), Decimal("1.0"), Fraction(1), "1"],
    "decimals": [*map(Decimal, ["0", "-0", "0E+1", "NaN", "-NaN", "sNaN", "NaN7", "Infinity"])],
    "long decimals": [Decimal("1." + "0" * 50 + digit) for digit in "12"],
    "fractions": [Fraction(1, 3), Fraction(-1, 3), Fraction(1 / 3), (1, 3)],
    "sets": [{1}, frozenset({1}), {1.0}, {True}, [1], {(1,)}, {frozenset({1})}, {1, None}, set()],
    "bytes": [b"a", bytearray(b"a"), bytearray(b"a\0"), bytearray()],
    "ranges": [range(0), range(1, 1), range(0, 3, 2), range(0, 4, 2), [0, 2], range(2**70)],
    "dates": [date(2024, 1, 1), datetime(2024, 1, 1), datetime(2024, 1, 1, microsecond=1)],
    "one instant": [
        datetime(2024, 1, 1, 12, tzinfo=UTC).astimezone(zone)
        for zone in (UTC, ZoneInfo("UTC"), timezone(HOUR), timezone(HOUR, "CET"), PARIS)
    ],
    "folds": [datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)],
    "times": [time(1), time(1, fold=1), time(1, tzinfo=UTC), HOUR, -HOUR, timedelta.max],
    "uuids": [uuid.UUID(int=1), str(uuid.UUID(int=1)), uuid.UUID(int=1).bytes],
    "paths": ["a/b", Path("a/b"), PurePosixPath("a/b"), Path("a/../a/b"), Path("a/\udcff")],
    "windows paths": [PureWindowsPath("C:/a"), PureWindowsPath("c:/A"), PureWindowsPath("C:a")],
    "enums": [1, Level.LOW, Rank.LOW, Access.READ, "low", Mode.low, *Odd],
    "flags": [Access(0), Access.READ | Access.WRITE, Access(8), Access(9)],
}


@pytest.mark.parametrize("group", LOOKALIKES)
def test_lookalikes_have_their_own_keys(share_an_entry, group):
    for first, second in itertools.combinations(LOOKALIKES[group], 2):
        assert not share_an_entry(first, second), (first, second)


@pytest.mark.parametrize("group", LOOKALIKES)
def test_value_comes_back_exactly(round_trip, share_an_entry, group):
    for value in LOOKALIKES[group]:
        hit = round_trip(value)
        assert type(hit) is type(value)
        assert hit == value if type(value) is set else repr(hit) == repr(value)
        assert hit is value or not isinstance(value, enum.Enum)
        assert share_an_entry(value, hit)


def test_uuid_keeps_whether_it_is_safe(round_trip, share_an_entry):
    safe = uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe)
    assert round_trip(safe).is_safe is uuid.SafeUUID.safe
    assert not share_an_entry(safe, uuid.UUID(int=1))


def test_decimal_context_changes_neither_key_nor_hit(cache, round_trip):
    value = Decimal("1.23456789E+30")
    key = cache.key(value, model="m")
    with decimal.localcontext(prec=2, capitals=0):
        assert cache.key(value, model="m") == key
        assert round_trip(value).as_tuple() == value.as_tuple()


def test_path_is_keyed_by_name_alone(cache, tmp_path):
    key = cache.key(tmp_path / "file", model="m")
    (tmp_path / "file").write_text("new contents")
    assert cache.key(tmp_path / "file", model="m") == key


def test_order_of_insertion_is_no_part_of_a_set(share_an_entry):
    first, second = set([0, 8, 16.0]), set([16.0, 8, 0])  # noqa: C405
    assert list(first) != list(second)
    assert share_an_entry(first, second)


@pytest.mark.slow
def test_set_is_encoded_alike_under_every_hash_seed():
    code = (
        "from servecore import _core;"
        "print(_core.encode([{*'abcdef'}, {*'abc', 1, None, frozenset('xyz'), ('a', 2)}]).hex())"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "123"
    }
    assert len(outputs) == 1


def test_renumbered_enum_does_not_read_an_old_member():
    stored = _core.encode(Level.LOW)
    with pytest.raises(ValueError, match="had another name"):
        _core.decode(stored.replace(b"LOW", b"OLD"))


@pytest.mark.parametrize(
    "value",
    [
        datetime(2024, 1, 1, tzinfo=type("Zone", (tzinfo,), {})()),
        datetime(2024, 1, 1, tzinfo=ZoneInfo.no_cache("Europe/Paris")),
        type("Day", (date,), {})(2024, 1, 1),
        type("Money", (Decimal,), {})(1),
        Fraction(1, 2**70_000),
    ],
    ids=["own zone", "uncached zone", "date subclass", "decimal subclass", "huge fraction"],
)
def test_value_that_cannot_be_restored_is_refused(cache, value):
    with pytest.raises(TypeError, match=r'cannot cache request\["x"\]'):
        cache.key({"x": value}, model="m")


@pytest.mark.slow
@isolated
def test_register_node_overrides_a_built_in():
    cache = sc.Cache("1MiB")
    assert cache.key(Decimal("1.0"), model="m") != cache.key(Decimal(1), model="m")
    sc.register_node(Decimal, float, Decimal)
    sc.register_node(Level, lambda level: None, lambda _: "any level")
    assert cache.key(Decimal("1.0"), model="m") == cache.key(Decimal(1), model="m")
    assert _core.decode(_core.encode(Level.LOW)) == "any level"


@pytest.mark.parametrize("whole", [{1, 2}, frozenset("ab"), bytearray(b"ab"), range(2), Odd.LIST])
def test_one_value_is_not_split_into_rows(cache, whole):
    function = cache.memoize_rows("xs")(lambda xs: (np.array(xs), whole))
    with pytest.raises(TypeError, match=r"cannot split response\[1\] into rows"):
        function([1, 2])


def test_values_can_be_rows(cache):
    computed = []

    @cache.memoize_rows("xs")
    def wrap(xs):
        computed.extend(xs)
        return [{x} for x in xs]

    wrap([Decimal(1), date.min])
    assert wrap([date.min, 1, Decimal(1)]) == [{date.min}, {1}, {Decimal(1)}]
    assert list(map(type, computed)) == [Decimal, date, int]
