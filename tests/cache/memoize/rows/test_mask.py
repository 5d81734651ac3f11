"""`mask=` leaves right padding out of a row's key, and nothing else."""

import numpy as np
import pytest

CAT, DOG, LONG = [5, 6, 7], [5, 8], [4] * 16


def pad(sentences, length, filler=0):
    ids = np.full((len(sentences), length), filler)
    mask = np.zeros_like(ids)
    for row, sentence in enumerate(sentences):
        ids[row, : len(sentence)] = sentence
        mask[row, : len(sentence)] = 1
    return ids, mask


def pooled(ids, mask):
    return (ids * mask).sum(1)


@pytest.fixture
def shapes():
    """The shape of each batch that reached the function."""
    return []


@pytest.fixture
def masked(cache, shapes):
    def masked(compute, names=("ids", "mask")):
        @cache.memoize_rows(*names, mask="mask")
        def function(ids, mask):
            shapes.append(tuple(ids.shape))
            assert len(ids) == len(mask)
            return compute(ids, mask)

        return function

    return masked


@pytest.mark.parametrize("names", [("ids", "mask"), ("ids",)])
@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_sentence_is_one_entry_at_any_padding(cache, masked, shapes, library, filler, names):
    convert, function = pytest.importorskip(library).asarray, masked(pooled, names)
    assert function(*map(convert, pad([CAT], 16, filler))).tolist() == [18]
    assert function(*map(convert, pad([DOG, CAT], 128, filler))).tolist() == [13, 18]
    assert function(*map(convert, pad([CAT, DOG], 5, filler))).tolist() == [18, 13]
    assert (shapes, len(cache)) == ([(1, 16), (1, 128)], 2)


@pytest.mark.parametrize("dtype", [bool, "u1", ">i4", "f4"])
def test_sentence_that_fills_its_batch_matches_its_padded_self(masked, shapes, dtype):
    function = masked(pooled)
    for length in (16, 128):
        ids, mask = pad([LONG], length)
        assert function(ids, mask.astype(dtype)).tolist() == [64]
    assert len(shapes) == 1


def test_padding_is_left_out_of_arguments_with_more_axes(masked, shapes):
    function = masked(lambda features, mask: features.sum(1))
    for length in (8, 32):
        ids, mask = pad([CAT], length)
        assert function(ids[..., None] * [1, 2], mask).tolist() == [[18, 36]]
    assert len(shapes) == 1


def test_rows_that_differ_in_more_than_padding_length_never_share(masked):
    rows = [
        ([5, 6, 0, 0, 0], [1, 1, 0, 0, 0]),
        ([5, 6, 0, 0, 0], [1, 1, 1, 0, 0]),  # A real token that is zero.
        ([5, 6, 0, 0, 0], [1, 0, 1, 0, 0]),  # A hole in the mask.
        ([5, 9, 0, 0, 0], [1, 0, 1, 0, 0]),  # Another token in the hole.
        ([5, 6, 0, 0, 0], [1, 2, 0, 0, 0]),  # Another weight.
        ([0, 0, 0, 5, 6], [0, 0, 0, 1, 1]),  # Left padding.
        ([5, 6, 1, 1, 1], [1, 1, 0, 0, 0]),  # Other fillers.
        ([5, 6, 2, 2, 2], [1, 1, 0, 0, 0]),
        ([5, 6, 1, 0, 0], [1, 1, 0, 0, 0]),  # Tails that hold information.
        ([5, 6, 1, 1, 2], [1, 1, 0, 0, 0]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0, 0]),
    ]
    function = masked(lambda ids, mask: list(zip(ids.tolist(), mask.tolist(), strict=True)))
    for _ in range(2):
        assert function(*map(np.array, zip(*rows, strict=True))) == rows


@pytest.mark.parametrize(
    "compute",
    [
        lambda ids, mask: ids * 2,
        lambda ids, mask: np.stack([ids, mask], axis=1),
        lambda ids, mask: {"pooled": pooled(ids, mask), "tokens": ids[..., None] * [1, 2]},
        lambda ids, mask: list(ids * 2),
    ],
    ids=["first axis", "later axis", "part of a tree", "list of arrays"],
)
def test_output_with_a_padded_axis_hits_only_at_that_length(masked, shapes, assert_same, compute):
    function = masked(compute)
    for sentences, length in [([CAT], 16), ([CAT, DOG], 128), ([DOG, CAT], 16), ([CAT], 128)]:
        batch = pad(sentences, length)
        assert_same(function(*batch), compute(*batch))
    assert shapes == [(1, 16), (2, 128), (1, 16)]


def test_output_as_wide_as_the_padding_by_chance_is_still_right(masked, assert_same):
    def embed(ids, mask):
        return np.outer(pooled(ids, mask), np.arange(16))

    function = masked(embed)
    for sentences, length in [([CAT], 16), ([CAT, DOG], 8), ([DOG, CAT, LONG], 16)]:
        assert_same(function(*pad(sentences, length)), embed(*pad(sentences, length)))


def test_without_a_mask_padding_is_part_of_the_key(cache):
    width = cache.memoize_rows("ids", "mask")(lambda ids, mask: [ids.shape[1]])
    assert [width(*pad([CAT], 16)), width(*pad([CAT], 128))] == [[16], [128]]


def test_mask_without_a_token_axis_is_refused(masked):
    with pytest.raises((TypeError, ValueError), match="mask"):
        masked(pooled)(np.ones((2, 4)), np.ones(2))
