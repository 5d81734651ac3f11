"""What a batched function is given when callers' containers are joined."""

import asyncio

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import servecore as sc


def given_for(cache, *calls, **options):
    """Make the calls together, and return what the function was given."""
    given = []

    @cache.memoize_rows("rows", batch=sc.Batching(max_wait=0), **options)
    async def number(rows):
        given.append(rows)
        return [0] * len(rows)

    async def main():
        await asyncio.gather(*map(number, calls))

    asyncio.run(main())
    return given


@pytest.mark.parametrize(
    "whole",
    [
        (1, "b", None),
        np.arange(6, dtype=">i2").reshape(3, 2),
        np.array(["a", "b", "wider"]),
        np.array([1, "b", None], object),
        np.array(["2020", "2021", "2022"], "M8[D]"),
        torch.arange(6).reshape(3, 2).bfloat16(),
    ],
    ids=lambda whole: str(getattr(whole, "dtype", "tuple")),
)
def test_arrays_and_tensors(cache, assert_same, whole):
    assert_same(given_for(cache, whole[:2], whole[2:]), [whole])


def test_jax_arrays(cache, assert_same):
    whole = pytest.importorskip("jax.numpy").arange(3.0)
    assert_same(given_for(cache, whole[:2], whole[2:]), [whole])


def test_a_frame_keeps_its_dtypes_and_attrs(cache):
    whole = pd.DataFrame(
        {
            "object": pd.Series([None, None, "a"], dtype=object),
            "category": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
            "nullable": pd.array([None, None, 3], "Int8"),
            "time": pd.to_datetime([None, None, "2024-01-01"], utc=True),
            "number": [1, 2, 3],
        },
        index=[0, 1, 2],
    )
    whole.attrs["unit"] = "m"
    (given,) = given_for(cache, whole[:2], whole[2:])
    pd.testing.assert_frame_equal(given, whole)
    assert given.attrs == whole.attrs


def test_frames_with_other_columns_are_not_joined(cache):
    assert len(given_for(cache, pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}))) == 2


def test_arrow_dictionaries_keep_their_codes(cache):
    calls = [pa.array([word]).dictionary_encode() for word in "ab"]
    assert [rows.indices.to_pylist() for rows in given_for(cache, *calls)] == [[0], [0]]


def test_key_does_not_hide_a_dtype(cache):
    calls = np.float32([1]), np.int8([2]), np.float32([3])
    given = given_for(cache, *calls, key=lambda rows: rows.tolist())
    assert [(rows.dtype, rows.tolist()) for rows in given] == [(np.float32, [1, 3]), (np.int8, [2])]
