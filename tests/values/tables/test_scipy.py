"""SciPy's sparse matrices and arrays as values."""

import copy

import numpy as np
import pytest
from codec_checks import colliding, mutants, put_together, take_apart
from scipy import sparse

from servecore import _core

DENSE = np.array([[1.0, 0, 2, 0], [0, 0, 0, 3]])


def csr(data, indices, indptr, /, **attributes):
    matrix = sparse.csr_array((np.array(data, float), indices, indptr), shape=(2, 4))
    matrix.indices, matrix.indptr = matrix.indices.astype("i4"), matrix.indptr.astype("i4")
    for name, attribute in attributes.items():
        setattr(matrix, name, attribute)
    return matrix


def assigned(cls):
    matrix = cls((2, 4))
    matrix[1, 3], matrix[0, 1] = 5, 6
    return matrix


WIDE = {"indices": np.array([0, 2, 3]), "indptr": np.array([0, 2, 3])}
VALUES = {
    **{
        f"{format}_{kind}": getattr(sparse, f"{format}_{kind}")(DENSE)
        for format in ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
        for kind in ("array", "matrix")
    },
    "float32": sparse.csr_array(DENSE, dtype="f4"),
    "bool": sparse.lil_array(DENSE > 0),
    "wider": sparse.csr_array(np.pad(DENSE, [(0, 0), (0, 1)])),
    "int64 indices": csr([1, 2, 3], [0, 2, 3], [0, 2, 3], **WIDE),
    "explicit zero": csr([1, 0, 2, 3], [0, 1, 2, 3], [0, 3, 4]),
    "unsorted": csr([2, 1, 3], [2, 0, 3], [0, 2, 3]),
    "stale flags": csr([2, 1, 3], [2, 0, 3], [0, 2, 3], has_canonical_format=True),
    "duplicates": csr([1, 1, 1, 3], [0, 2, 2, 3], [0, 3, 4]),
    "duplicate coordinates": sparse.coo_array(([1.0, 1.0], ([0, 0], [1, 1])), shape=(2, 4)),
    "blocks": sparse.bsr_array(DENSE, blocksize=(2, 2)),
    "no blocks": sparse.bsr_array((2, 4), blocksize=(2, 2)),
    "no diagonals": sparse.dia_array((2, 4)),
    "no entries": sparse.csr_array((2, 4)),
    "no rows": sparse.csr_array((0, 4)),
    "assigned lil": assigned(sparse.lil_array),
    "assigned dok": assigned(sparse.dok_array),
    "one axis": sparse.csr_array(DENSE[0]),
    "one axis of keys": sparse.dok_array(DENSE[0]),
    "three axes": sparse.coo_array(DENSE.reshape(2, 2, 2)),
}


def state(matrix):
    twin = copy.copy(matrix) if hasattr(matrix, "indptr") else matrix
    flags = [
        bool(getattr(twin, f"has_{name}", 0)) for name in ("sorted_indices", "canonical_format")
    ]
    attributes = {name: item for name, item in sorted(vars(matrix).items()) if "has_" not in name}
    return type(matrix), matrix.dtype, flags, attributes


def test_values_that_differ_have_different_keys(cache):
    assert colliding(cache, VALUES) == []


@pytest.mark.parametrize("name", VALUES)
def test_hit_equals_the_original_which_is_left_alone(round_trip, assert_same, name):
    before = copy.deepcopy(vars(VALUES[name]))
    assert_same(state(round_trip(VALUES[name])), state(VALUES[name]))
    assert_same(vars(VALUES[name]), before)


def test_equal_matrices_share_a_key_whatever_they_have_cached(share_an_entry):
    checked = sparse.csr_array(np.vstack([DENSE, DENSE]))[2:]
    assert checked.has_canonical_format
    assert share_an_entry(checked, sparse.csr_array(DENSE))


def test_sorting_a_borrowed_hit_leaves_the_entry_alone(cache):
    key = cache.key(1, model="m")
    cache.put(key, VALUES["unsorted"])
    cache.get(key, copy=False).sort_indices()
    assert cache.get(key).indices.tolist() == [2, 0, 3]


class Tagged(sparse.csr_array): ...


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Tagged(DENSE), "subclass of a SciPy sparse class"),
        (csr([1], [0], [0, 1, 1], tenant="a"), "the attribute 'tenant'"),
    ],
)
def test_state_that_would_be_lost_is_refused(cache, value, reason):
    with pytest.raises(TypeError, match=reason):
        cache.key(value, model="m")


@pytest.mark.parametrize(
    ("name", "part", "hostile", "problem"),
    [
        ("csr_array", 1, np.array([0, 2, 4]), "out of range"),
        ("csr_array", 1, np.array([0, -1, 3]), "out of range"),
        ("no entries", 2, np.array([0, 9, 0]), "out of range"),
        ("csc_array", 2, np.array([0, 2, 1, 2, 3]), "invalid indptr"),
        ("duplicates", 4, True, "has duplicates"),
        ("lil_array", 1, [[0, 4], [3]], "out of range"),
        ("dok_array", 1, {(2, 0): 1.0}, "out of range"),
        ("dia_array", 1, np.array([0, -(2**31)], "i4"), "out of range"),
    ],
)
def test_hostile_indices_are_rejected(name, part, hostile, problem):
    tree = take_apart(VALUES[name])
    tree.children[3][part] = hostile
    with pytest.raises(ValueError, match=problem):
        put_together(tree)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_values_are_refused_or_usable(count):
    accepted = list(mutants(VALUES.values(), count))
    assert 0 < len(accepted) < count
    for matrix in accepted:
        _core.encode(matrix)
        if max(matrix.shape) < 1000:
            assert matrix.toarray().shape == matrix.shape
