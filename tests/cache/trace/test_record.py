"""`Cache.record`, and the trace that it writes."""

import os
import signal
import warnings

import numpy as np
import pytest
from children import Fork, PipeSemaphore, in_fork, isolated
from waiting import eventually

import servecore as sc
from servecore.cache.trace import sampler
from servecore.cache.trace.format import RECORD, Totals, read_trace


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.trace"


def read(path):
    with open(path, "rb") as file:
        return read_trace(file)


def ask(cache, request, response="answer", model="m", **options):
    key = cache.key(request, model=model)
    if cache.get(key) is None:
        cache.put(key, response, **options)


def test_each_request_is_recorded_in_order_with_its_size_and_cost(cache, path):
    ask(cache, "before", cost=1)
    with cache.record(path):
        for request in ("small", "large", "small", "before"):
            ask(cache, request, bytes(64_000 if request == "large" else 1), cost=0.5, ttl=3600)
    ask(cache, "after")
    trace = read(path)
    keys, records = trace.records["key"].tolist(), trace.records
    assert [keys.index(key) for key in keys] == [0, 1, 0, 3]
    assert (records["granules"] * 64).tolist() == [192, 64_192, 192, 192]
    assert records["cost_ns"].tolist() == [5e8, 5e8, 5e8, 1e9]
    assert [round(ms / 600_000) for ms in records["ttl_ms"]] == [6, 6, 6, 0]
    assert (trace.totals, trace.sample_shift, trace.cache_size) == ((4, 2.5e9, 0), 0, 8 << 20)


def test_file_has_no_request_response_or_model_name(cache, path):
    with cache.record(path):
        ask(cache, "private", "private", model="private")
    assert len(read(path).records) == 1
    assert b"priv" not in path.read_bytes()


def test_invalidation_makes_it_another_key(cache, path):
    with cache.record(path):
        ask(cache, 1)
        cache.invalidate("m")
        ask(cache, 1)
    assert len(set(read(path).records["key"])) == 2


def test_exception_still_writes_the_trace_and_frees_the_memory(cache, path):
    with pytest.raises(KeyError), cache.record(path):
        ask(cache, 1)
        cache.clear()
        assert cache.stats().used_bytes > 0
        raise KeyError
    assert (len(read(path).records), cache.stats().used_bytes) == (1, 0)


def test_second_recording_is_refused_and_spares_the_first(cache, path):
    other = path.with_name("other")
    with cache.record(path):
        with pytest.raises(ValueError, match="already being recorded"), cache.record(other):
            pass
        ask(cache, 1)
    assert (len(read(path).records), other.exists()) == (1, False)


def test_unwritable_path_fails_at_once_and_allows_another_try(cache, path):
    with pytest.raises(FileNotFoundError), cache.record(path / "absent" / "trace"):
        pytest.fail("the block ran")
    with cache.record(path):
        pass
    assert read(path).totals == (0, 0, 0)


def test_cache_may_be_closed_meanwhile(cache, path):
    with cache.record(path):
        ask(cache, 1)
        cache.close()
    assert len(read(path).records) == 1


@isolated
def test_other_processes_requests_are_recorded(name, path):
    warnings.filterwarnings("ignore", ".*fork")
    cache = sc.Cache("1MiB", shared=name)
    with cache.record(path):
        in_fork(lambda: [ask(sc.Cache("1MiB", shared=name), n % 3) for n in range(10)])
    assert (len(read(path).records), len(set(read(path).records["key"]))) == (10, 3)


@isolated
def test_killed_recorder_leaves_nothing_behind(name, path):
    started = PipeSemaphore()

    def record_for_ever():
        with sc.Cache("1MiB", shared=name).record(path):
            started.release()
            signal.pause()

    recorder = Fork(record_for_ever)
    started.acquire()
    recorder.kill()
    cache = sc.Cache("1MiB", shared=name)
    with cache.record(path):
        ask(cache, 1)
    cache.clear()
    assert (len(read(path).records), cache.stats().used_bytes) == (1, 0)


@pytest.mark.parametrize("is_shared", [False, True])
@isolated
def test_forked_child_that_leaves_the_block_does_not_end_the_recording(name, path, is_shared):
    warnings.filterwarnings("ignore", ".*fork")
    cache = sc.Cache("1MiB", shared=name if is_shared else None)
    with cache.record(path):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            ask(cache, 1)
    if not child:
        os._exit(0)
    assert len(read(path).records) == 1


def test_full_trace_of_few_keys_ends_early(cache, path, caplog):
    with cache.record(path, max_size="16KiB"):
        for _ in range(2000):
            ask(cache, 1)
        eventually(lambda: caplog.messages)
    trace = read(path)
    assert path.stat().st_size == 16 << 10
    assert trace.totals.requests == len(trace.records) == 510
    assert caplog.messages == ["the trace is full, and ends after 510 requests"]


def test_full_trace_of_many_keys_keeps_all_requests_of_some(cache, path, monkeypatch):
    monkeypatch.setattr(sampler, "MIN_KEYS", 20)
    with cache.record(path, max_size="16KiB"):
        for request in [*range(2000)] * 3:
            ask(cache, request)
    trace = read(path)
    assert (trace.totals.requests, trace.sample_shift) == (6000, 4)
    assert set(np.unique(trace.records["key"], return_counts=True)[1]) == {3}
    assert path.stat().st_size <= 16 << 10


def test_sampler_halves_as_often_as_one_batch_needs(monkeypatch):
    monkeypatch.setattr(sampler, "MIN_KEYS", 20)
    records = np.zeros(1 << 14, RECORD)
    records["key"] = np.arange(1 << 14, dtype=np.uint64) << np.uint64(50)
    kept = sampler.Sampler(16 << 10)
    assert kept.add(records, Totals(len(records)))
    assert (kept.shift, len(kept.trace().records)) == (6, 256)
