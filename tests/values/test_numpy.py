"""NumPy arrays and scalars, in every dtype and memory layout."""

import ml_dtypes
import numpy as np
import pytest

NUMBERS = list("?bBhHiIlLqQefdFD")
TIMES = ["M8[ns]", "M8[D]", "M8[15m]", "m8[us]", "m8[Y]"]
TEXT = ["S1", "S7", "U1", "U5"]
SWAPPED = [">i2", ">u8", ">f4", ">c16", ">U3", ">M8[s]"]
REDUCED = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SCALAR_DTYPES = NUMBERS + TIMES + TEXT + [getattr(ml_dtypes, name) for name in REDUCED]

LAYOUTS = {
    "contiguous": lambda x: x,
    "zero-dimensional": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
    "empty inner axis": lambda x: x[:, :0],
    "strided": lambda x: x[::2, 1::3],
    "column": lambda x: x[:, 3],
    "reversed": lambda x: x[::-1, ::-1],
    "fortran": np.asfortranarray,
    "permuted": lambda x: x.reshape(2, -1, 3, 2).transpose(2, 0, 3, 1),
    "broadcast": lambda x: np.broadcast_to(x[0], (5, x.shape[1])),
    "many axes": lambda x: x.reshape((1,) * 28 + x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
}

needs_string_dtype = pytest.mark.skipif(
    not hasattr(np.dtypes, "StringDType"), reason="StringDType is new in NumPy 2"
)


def sample(dtype, rows=4):
    return np.random.default_rng(0).integers(0, 100, (rows, 6)).astype(dtype)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("dtype", SCALAR_DTYPES + SWAPPED + ["g", "G"], ids=str)
def test_array_keeps_its_dtype_and_bytes(round_trip, assert_same, dtype, copy):
    array = sample(dtype)
    assert_same(round_trip(array, copy=copy), array)


@pytest.mark.parametrize("dtype", SCALAR_DTYPES, ids=str)
def test_scalar_stays_a_scalar_of_its_type(round_trip, assert_same, dtype):
    scalar = sample(dtype)[0, 0]
    assert_same(round_trip(scalar), scalar)


@pytest.mark.parametrize(
    "value",
    [np.str_(""), np.bytes_(b""), np.str_("a\0"), np.bytes_(b"a\0"), np.datetime64("NaT", "s")],
    ids=repr,
)
def test_empty_padded_and_missing_scalars_come_back(round_trip, assert_same, value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize("rows", [4, 20_000])
@pytest.mark.parametrize("dtype", ["u1", "f4", ">f8", "S3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_its_contiguous_copy(
    round_trip, assert_same, share_an_entry, layout, dtype, rows
):
    array = LAYOUTS[layout](sample(dtype, rows))
    found = round_trip(array)
    assert_same(found, array)
    assert found.flags.c_contiguous
    assert found.flags.writeable
    assert share_an_entry(array, array.copy(order="C"))


def test_nan_payloads_survive(round_trip):
    bits = np.array([0x7FC00001, 0xFFC12345, 0x7F800001, 0x80000000], np.uint32)
    assert round_trip(bits.view(np.float32)).view(np.uint32).tolist() == bits.tolist()


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    "items", [["", "é", "\ud800", "x" * 2000], [b"", b"\0", b"ab", b"c"], ["a", b"a", "b", b""]]
)
def test_object_array_of_text_comes_back(round_trip, assert_same, items, copy):
    square = np.array(items, dtype=object).reshape(2, 2)
    arrays = [square, square.T, square[:0], square[1, 1, ...]]
    assert_same(round_trip(arrays, copy=copy), arrays)


def test_object_arrays_match_by_content(share_an_entry):
    first, same, other = (
        np.array(words.split(), dtype=object) for words in ("ab cd", "ab  cd", "abc d")
    )
    assert share_an_entry(first, same)
    assert not share_an_entry(first, other)


@needs_string_dtype
def test_variable_width_strings_come_back(round_trip, assert_same):
    array = np.array([["", "short"], ["é" * 40, "x" * 3000]], dtype=np.dtypes.StringDType())
    assert_same(round_trip([array, array.T]), [array, array.T])


@needs_string_dtype
def test_variable_width_strings_match_by_content(share_an_entry):
    first, same, other = (np.array(["x" * 100 + end], dtype="T") for end in "aab")
    assert share_an_entry(first, same)
    assert not share_an_entry(first, other)
    assert not share_an_entry(first, first.astype(object))


@needs_string_dtype
@pytest.mark.parametrize("options", [{"na_object": None}, {"coerce": False}], ids=str)
def test_options_of_a_string_dtype_are_never_dropped(round_trip, assert_same, options):
    array = np.array(["a"], dtype=np.dtypes.StringDType(**options))
    try:
        found = round_trip(array)
    except TypeError:
        return
    assert_same(found, array)


def test_same_bytes_in_any_other_dtype_miss(cache):
    dtypes = {np.dtype(dtype) for dtype in SCALAR_DTYPES + SWAPPED}
    assert len({cache.key(np.zeros(4, dtype), model="m") for dtype in dtypes}) == len(dtypes)


def test_dtypes_are_values(cache, round_trip):
    names = [*SCALAR_DTYPES, *SWAPPED, "O", "i4,f8", "i4,O", [("a", "i4"), ("b", "f8")]]
    dtypes = list(map(np.dtype, names))
    for dtype, hit in zip(dtypes, round_trip(dtypes), strict=True):
        assert (hit, type(hit)) == (dtype, type(dtype))
    assert len({cache.key(dtype, model="m") for dtype in dtypes}) == len(dtypes)


def test_a_scalar_class_is_refused_with_the_dtype_to_pass(cache):
    with pytest.raises(TypeError, match=r"Pass numpy.dtype\(numpy.float32\)"):
        cache.key(np.float32, model="m")
