"""`invalidate`, `clear` and `delete` are durable, and reach other processes. So that no poll can
hide a fault, most caches here never poll."""

import os
import random
import signal

import pytest
from disk_caches import NEVER, assert_consistent, bytes_in, fill, found, open_cache, vector
from segments import get, put
from waiting import eventually

import servecore as sc
from servecore import _core
from servecore.cache.tiers.disk import entries
from servecore.cache.tiers.disk.invalidation_log import Record

REMOVALS = {
    "model": lambda cache: cache.invalidate("m"),
    "version": lambda cache: cache.invalidate("m", 1),
    "clear": lambda cache: cache.clear(),
    "delete": lambda cache: cache.delete(cache.key("x", model="m", version=1)),
}


@pytest.fixture(params=REMOVALS)
def removal(request):
    return request.param


def remove_and_die(folder, removal):
    cache = open_cache(folder)
    put(cache, "x", "old", version=1)
    put(cache, "y", "same version", version=1)
    put(cache, "x", "other version", version=2)
    put(cache, "x", "other model", model="n")
    yield cache.flush()
    REMOVALS[removal](cache)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_removal_is_durable_when_it_returns_and_spares_the_rest(start, folder, children, removal):
    child = children.start(remove_and_die, folder, removal)
    assert child.get()
    child.go()._process.join()
    cache = start()
    left = [get(cache, "y", version=1), get(cache, "x", version=2), get(cache, "x", model="n")]
    spared = {"delete": 3, "version": 2, "model": 1, "clear": 0}[removal]
    assert get(cache, "x", version=1) is None
    assert (
        left
        == [None] * (3 - spared) + ["same version", "other version", "other model"][3 - spared :]
    )
    assert cache.disk_stats().entries == spared


def test_a_removal_reaches_the_memory_of_another_process(start, removal):
    one, other = start(), start()
    put(other, "x", "old", version=1)
    assert other.flush()
    REMOVALS[removal](one)
    eventually(lambda: get(other, "x", version=1) is None)
    put(other, "x", "new", version=1)
    assert other.flush()
    assert get(one, "x", version=1) == "new"


def test_another_process_stops_finding_the_entry_on_the_disk_at_once(start, removal):
    one, other = start(sync_seconds=NEVER), start(sync_seconds=NEVER)
    put(one, "x", "old", version=1)
    assert one.flush()
    REMOVALS[removal](one)
    assert get(other, "x", version=1) is None


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_queued_write_cannot_bring_the_entry_back(start, held_back, removal, where):
    writer = start(sync_seconds=NEVER)
    remover = writer if where == "here" else start()
    with held_back(writer):
        put(writer, "x", "old", version=1)
        REMOVALS[removal](remover)
        assert get(remover, "x", version=1) is None
    assert writer.flush()
    assert get(start(), "x", version=1) is None


def test_a_removal_during_a_read_leaves_nothing_in_memory(start, monkeypatch, removal):
    cache, read = start(sync_seconds=NEVER), entries.read
    put(cache, "x", "old", version=1)
    assert cache.flush() and cache.evict() == 1
    disk = cache._tiers.disk

    def read_then_remove(*arguments):
        rows = read(*arguments)
        REMOVALS[removal](cache)
        return rows

    with monkeypatch.context() as patch:
        patch.setattr(entries, "read", read_then_remove)
        key = cache.key("x", model="m", version=1)
        assert disk.fetch([key]).response(key, None) == "old"
    assert get(cache, "x", version=1) is None


def test_a_key_from_before_an_invalidation_finds_and_stores_nothing(start):
    cache = start()
    old = cache.key("x", model="m")
    cache.invalidate("m")
    assert not cache.put(old, "old") and cache.flush()
    assert get(start(), "x") is None
    put(cache, "x", "new")
    assert cache.flush()
    assert (cache.get(old), cache.delete(old), get(start(), "x")) == (None, False, "new")


def test_delete_says_whether_there_was_an_entry(start, held_back):
    cache = start()
    assert fill(cache, [1, 2]) and cache.evict(1) == 1
    with held_back(cache):
        cache.put(cache.key(3, model="m"), vector(3))
        assert cache.delete(cache.key(2, model="m")) and cache.evict(1) == 1
        assert [cache.delete(cache.key(n, model="m")) for n in (1, 3, 1, 4)] == [1, 1, 0, 0]


def test_cache_clear_removes_one_function_from_the_disk(start):
    calls = []

    def one(x):
        calls.append("one")

    def other(x):
        calls.append("other")

    for clears in (True, False):
        with start() as cache:
            cached = [cache.memoize(model="m", version=1)(function) for function in (one, other)]
            assert [function(1) for function in cached] == [None, None]
            if clears:
                cached[0].cache_clear()
    assert calls == ["one", "other", "one"]


def test_clear_gives_the_room_back(start, folder):
    cache = start()
    assert fill(cache, range(3000))
    cache.clear()
    assert cache.disk_stats().entries == 0
    eventually(lambda: bytes_in(folder) < 400_000)
    assert_consistent(folder)


def test_a_process_that_has_fallen_behind_the_log_drops_its_memory(start):
    behind, busy = start(size="1MiB", sync_seconds=NEVER), start(size="1MiB")
    assert fill(behind, [1]) and fill(behind, [2], model="n")
    busy.invalidate("m")
    busy._tiers.disk._append(*[Record(name) for name in range(300)])
    behind._tiers.disk._poll()
    assert (found(behind, [1]), found(behind, [2], model="n"), behind.disk_stats().hits) == (
        [],
        [2],
        1,
    )


def test_the_processes_of_a_shared_cache_agree_at_once(start, name, removal):
    one, other = (start(shared=name, sync_seconds=NEVER) for _ in range(2))
    put(one, "x", "old", version=1)
    assert one.flush()
    REMOVALS[removal](one)
    assert get(other, "x", version=1) is get(one, "x", version=1) is None
    assert put(other, "x", "new", version=1) and other.flush()
    assert len(one) == 1  # the removal was not replayed a second time
    assert get(start(), "x", version=1) == "new"


def test_a_shared_cache_catches_up_with_what_happened_while_nobody_had_it(start, name, removal):
    with start(shared=name) as shared:
        put(shared, "x", "old", version=1)
    REMOVALS[removal](start())
    assert get(start(shared=name), "x", version=1) is None


def test_the_processes_of_a_shared_cache_must_have_the_same_disk(start, name, folder, tmp_path):
    start(shared=name)
    for disk in (None, sc.Disk(tmp_path / "other", size="8MiB")):
        with pytest.raises(ValueError, match=f"disk='{folder}'"):
            sc.Cache("256KiB", shared=name, disk=disk)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_agree_with_a_dict(start, folder, seed):
    rng, cache, expected = random.Random(seed), start(memory="16KiB"), {}
    for step in range(400):
        model, version, request = wanted = rng.choice("mn"), rng.randrange(2), rng.randrange(8)
        key, dice = cache.key(request, model=model, version=version), rng.random()
        if dice < 0.04:
            cache.invalidate(model, version)
            expected = {k: v for k, v in expected.items() if k[:2] != (model, version)}
        elif dice < 0.08:
            assert cache.delete(key) is (expected.pop(wanted, None) is not None)
        elif dice < 0.1:
            cache.close()
            cache = start(memory="16KiB")
        else:
            fresh = (step, bytes(rng.choice([10, 3000, 30_000])))
            assert cache.get_or_compute(key, lambda: fresh) == expected.setdefault(wanted, fresh)  # noqa: B023
    cache.close()
    assert_consistent(folder)


def test_a_stalled_shared_store_fails_no_lookup_and_loses_no_write(start, name, monkeypatch):
    def time_out(*arguments):
        raise TimeoutError

    one, other = (start(shared=name, sync_seconds=NEVER) for _ in range(2))
    one.invalidate("n")
    start().invalidate("n")
    monkeypatch.setattr(_core, "replay_invalidation", time_out)
    assert found(other, [1]) == [] and fill(other, [1])
