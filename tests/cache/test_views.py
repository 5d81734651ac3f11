"""`copy=False` lends read-only views that pin their entry."""

import gc

import numpy as np
import pytest

import servecore as sc

VALUES = np.arange(1024.0)


def test_views_share_the_stored_bytes_and_copies_do_not(cache, put_all):
    [key] = put_all(cache, [0], {"x": VALUES})
    view = cache.get(key, copy=False)["x"]
    assert np.shares_memory(view, cache.get(key, copy=False)["x"])
    assert not np.shares_memory(view, cache.get(key)["x"])
    assert not np.shares_memory(view, VALUES)


def test_view_cannot_be_written_or_made_writeable(round_trip):
    view = round_trip(VALUES, copy=False)
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True


def test_views_are_aligned_to_64_bytes(round_trip):
    for extra in range(8):
        _, *views = round_trip(["x" * extra, VALUES[: 129 + extra], VALUES], copy=False)
        assert [view.ctypes.data % 64 for view in views] == [0, 0]


@pytest.mark.parametrize(
    "remove",
    [
        lambda cache, key: None,
        lambda cache, key: cache.evict(),
        lambda cache, key: cache.delete(key),
        lambda cache, key: cache.invalidate("m"),
        lambda cache, key: cache.clear(),
    ],
    ids=["pressure", "evict", "delete", "invalidate", "clear"],
)
def test_slice_of_a_view_survives_the_reuse_of_the_cache(small_cache, put_all, remove):
    [key] = put_all(small_cache, ["borrowed"], [VALUES, -VALUES])
    view = small_cache.get(key, copy=False)[1][10:]
    remove(small_cache, key)
    put_all(small_cache, range(100), np.zeros(1000))
    np.testing.assert_array_equal(view, -VALUES[10:])


@pytest.mark.parametrize("close", [True, False], ids=["closed", "collected"])
def test_view_survives_its_cache(put_all, close):
    cache = sc.Cache("256KiB")
    view = cache.get(*put_all(cache, [0], VALUES), copy=False)
    if close:
        cache.close()
    del cache
    gc.collect()
    with sc.Cache("256KiB") as successor:
        put_all(successor, range(100), np.zeros(1000))
        np.testing.assert_array_equal(view, VALUES)


def test_removed_entry_leaves_at_once_and_frees_its_bytes_with_its_last_view(cache, put_all):
    empty = cache.stats().used_bytes
    [key] = put_all(cache, [0], VALUES)
    views = [cache.get(key, copy=False) for _ in range(2)]
    assert cache.evict() == 1
    assert (len(cache), cache.get(key)) == (0, None)
    views.pop()
    assert cache.stats().used_bytes >= empty + VALUES.nbytes
    views.pop()
    assert cache.stats().used_bytes == empty


def test_put_blocked_by_views_evicts_nothing_and_fits_once_they_go(small_cache, put_all):
    keys = put_all(small_cache, range(24), VALUES)
    views = [small_cache.get(key, copy=False) for key in keys[::2]]
    large = small_cache.key("large", model="m")
    assert small_cache.put(large, bytes(128 << 10)) is False
    assert len(small_cache) == 24
    views.clear()
    assert small_cache.put(large, bytes(128 << 10)) is True


def test_borrowing_falls_back_to_copies_when_pins_run_out(small_cache):
    keys = [small_cache.key(n, model="m") for n in range(400)]
    for n, key in enumerate(keys):
        small_cache.put(key, np.full(8, n))

    def is_lent(n):
        return np.shares_memory(*(small_cache.get(keys[n], copy=False) for _ in range(2)))

    views = [small_cache.get(key, copy=False) for key in keys]
    assert [view.tolist() for view in views] == [[n] * 8 for n in range(400)]
    # Of the 128 pin slots, half are kept back for reads that copy.
    assert not any(view.flags.writeable for view in views[:64])
    assert not is_lent(399)
    views.clear()
    assert is_lent(399)


@pytest.mark.slow
def test_interpreter_exits_cleanly_with_views_alive(run_python):
    printed = run_python("""
        import numpy as np
        import servecore as sc

        cache = sc.Cache("1MiB")
        ones = cache.memoize(copy=False)(lambda n: np.ones(n))
        cycle = [ones(500), ones(500), cache, ones]
        cycle.append(cycle)
        print(cycle[1].sum())
    """)
    assert printed == "500.0"
