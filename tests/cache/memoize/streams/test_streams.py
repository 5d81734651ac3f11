"""What holds for generators and async generators alike."""

import random
import time
import tracemalloc
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from waiting import eventually

import servecore as sc


class Model:
    """Yields `(run, position)` if it samples, and otherwise the position."""

    def __init__(self, *, samples=False, fails=()):
        self.samples, self.fails = samples, set(fails)  # each failure is a (run, position)
        self.runs = self.made = self.closed = 0

    def generate(self, count):
        run, self.runs = self.runs, self.runs + 1
        try:
            for position in range(count):
                if (run, position) in self.fails:
                    raise OSError(f"run {run} failed")
                self.made += 1
                yield (run, position) if self.samples else position
        finally:
            self.closed += 1


def run_of(run, count):
    return [(run, position) for position in range(count)]


def test_first_caller_gets_items_as_they_are_made_and_later_ones_a_replay(memoize):
    stream = memoize((model := Model()).generate)
    first = stream(3)
    assert model.runs == 0
    assert [(item, model.made) for item in first] == [(0, 1), (1, 2), (2, 3)]
    assert (list(stream(3)), model.runs) == ([0, 1, 2], 1)
    assert (stream.cache_info().hits, stream.cache_info().misses) == (1, 1)


@pytest.mark.parametrize("items", [[], [None], [None, "", b"", (), 0]], ids=repr)
def test_replay_has_exactly_the_items_of_the_original(memoize, items):
    stream = memoize(lambda x: (yield from items))
    assert list(stream(0)) == list(stream(0)) == items
    assert stream.cache_info().hits == 1


def test_follower_starts_at_the_first_item_and_may_overtake(memoize):
    stream = memoize((model := Model(samples=True)).generate)
    first = stream(5)
    head = list(islice(first, 2))
    assert list(stream(5)) == run_of(0, 5)
    assert (head + list(first), model.runs) == (run_of(0, 5), 1)


def test_each_caller_gets_the_item_as_it_was_when_it_was_yielded(memoize):
    def count_in_place(x):
        array = np.zeros(1, int)
        for array[0] in range(3):
            yield array

    stream = memoize(count_in_place)
    first = stream(0)
    next(first)[0] = 99
    assert [[item[0] for item in list(stream(0))] for _ in range(2)] == [[0, 1, 2]] * 2
    first.close()


def test_abandoned_stream_is_closed_and_not_stored(memoize, cache):
    stream = memoize((model := Model()).generate)
    first = stream(2)
    assert list(islice(first, 2)) == [0, 1]  # every item, but not the end
    first.close()
    assert (model.closed, len(cache)) == (1, 0)
    assert (list(stream(2)), model.runs) == ([0, 1], 2)


def test_follower_finishes_the_run_that_its_first_caller_abandoned(memoize):
    stream = memoize((model := Model(samples=True)).generate)
    first, follower = stream(4), stream(4)
    assert next(first) == next(follower)
    first.close()
    assert (list(follower), model.runs) == (run_of(0, 4)[1:], 1)


def test_failed_stream_is_not_stored_and_its_follower_finishes_on_a_new_run(memoize, cache):
    stream = memoize((model := Model(fails=[(0, 2)])).generate)
    first, follower = stream(4), stream(4)
    assert [next(first), next(follower), next(first)] == [0, 0, 1]
    with pytest.raises(OSError, match="run 0"):
        next(first)
    assert len(cache) == 0
    assert (list(follower), model.runs) == ([1, 2, 3], 2)


def test_follower_gets_the_error_and_not_the_rest_of_another_sampling(memoize):
    stream = memoize(Model(samples=True, fails=[(0, 1)]).generate)
    first, follower = stream(4), stream(4)
    assert next(first) == next(follower)
    for caller in (follower, first):
        with pytest.raises(OSError, match="run 0"):
            next(caller)


def test_follower_retries_once_on_a_stream_that_always_fails(memoize):
    stream = memoize((model := Model(fails=[(run, 1) for run in range(9)])).generate)
    callers = [stream(3) for _ in range(2)]
    assert [next(caller) for caller in callers] == [0, 0]
    for caller in callers:
        with pytest.raises(OSError, match="failed"):
            next(caller)
    assert model.runs == 2


@pytest.mark.parametrize("samples", [False, True])
def test_any_interleaving_gives_each_caller_the_items_of_one_run(memoize, samples):
    rng, finished = random.Random(0), 0
    for _ in range(30):
        fails = [(run, rng.randrange(10)) for run in range(4)]
        stream = memoize(Model(samples=samples, fails=fails).generate)
        callers = [(stream(5), []) for _ in range(5)]
        while callers:
            caller, items = entry = rng.choice(callers)
            try:
                items.append(next(caller))
                if rng.random() > 0.05:
                    continue
                caller.close()
            except StopIteration:
                assert len(items) == 5
                finished += 1
            except OSError:
                pass
            callers.remove(entry)
            count = len(items)
            assert items == (run_of(items[0][0], count) if samples and items else [*range(count)])
    assert finished > 50


@pytest.mark.parametrize("how", ["invalidate", "clear", "cache_clear"])
def test_invalidation_ends_replays_and_joining(memoize, cache, how):
    stream = memoize(Model(samples=True).generate, model="m")
    invalidate = {"invalidate": lambda: cache.invalidate("m"), "clear": cache.clear}.get(
        how, stream.cache_clear
    )
    old = stream(3)
    next(old)
    invalidate()
    assert list(stream(3)) == run_of(1, 3)
    assert list(old) == run_of(0, 3)[1:]
    assert list(stream(3)) == run_of(1, 3)
    invalidate()
    assert list(stream(3)) == run_of(2, 3)


def test_ttl_ends_replays_and_joining(memoize):
    stream = memoize(Model(samples=True).generate, ttl=0.01)
    stalled = stream(2)
    next(stalled)
    started = time.monotonic()
    eventually(lambda: time.monotonic() - started > 0.01)
    assert list(stream(2)) == run_of(1, 2)
    eventually(lambda: list(stream(2)) != run_of(1, 2))
    assert list(stalled) == [(0, 1)]


@pytest.mark.parametrize(("age", "is_stored"), [(0, True), (1000, False)])
def test_caches_ttl_counts_from_the_start_of_the_run(memoize, monkeypatch, age, is_stored):
    with sc.Cache("1Mi", ttl=1000) as cache:
        next(slow := memoize(Model().generate, cache)(2))
        now = time.monotonic() + age
        clock = SimpleNamespace(monotonic=lambda: now, thread_time=time.thread_time)
        monkeypatch.setattr("servecore.cache.memoize.streams.stream.time", clock)
        assert (list(slow), len(cache)) == ([1], is_stored)


def test_stream_whose_argument_changes_is_for_its_first_caller_alone(memoize):
    stream = memoize(lambda words: (yield from words))
    words = ["a", "b", "c"]
    first, follower = stream(words), stream(["a", "b", "c"])
    assert next(first) == next(follower) == "a"
    words[1] = "changed"
    assert next(first) == "changed"
    words[1] = "b"
    assert (list(first), list(follower)) == (["c"], ["b", "c"])
    assert list(stream(words)) == ["a", "b", "c"]


def test_stream_whose_dependency_changes_is_not_stored(memoize, cache):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 1, bias=False)

    def load(weight):
        layer.load_state_dict({"weight": torch.tensor([[weight]])})

    def weights(count):
        for _ in range(count):
            yield layer.weight.item()

    stream = memoize(weights, depends_on=[layer])
    load(1.0)
    first = stream(2)
    assert next(first) == 1
    load(2.0)
    assert (list(first), len(cache)) == ([2], 0)
    assert list(stream(2)) == list(stream(2)) == [2, 2]
    load(1.0)
    assert (list(stream(2)), stream.cache_info().hits) == ([1, 1], 1)


@pytest.mark.parametrize("fresh", [[1, 9], [1], [1, 2, 3]])
def test_audit_finds_other_items_and_another_length(memoize, fresh):
    runs = [fresh, [1, 2], [1, 2]]
    stream = memoize(lambda x: (yield from runs.pop()), audit=1)
    assert list(stream(0)) == list(stream(0)) == [1, 2]
    with pytest.warns(sc.AuditWarning, match="a cached stream"):
        assert list(stream(0)) == [1, 2]
    assert (stream.cache_info().audits, stream.cache_info().mismatches) == (2, 1)


def test_endless_stream_holds_a_bounded_amount_and_is_logged(memoize, small_cache, caplog):
    def endless(x):
        while True:
            yield bytes(100_000)

    stream = memoize(endless, small_cache, model="m")
    first, stalled = stream(0), stream(0)
    assert next(first) == next(stalled)
    tracemalloc.start()
    try:
        assert sum(map(len, islice(first, 100))) == 10_000_000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert next(stalled) == bytes(100_000)
    (message,) = caplog.messages
    assert "model 'm' is too large" in message and "stream" in message
    first.close(), stalled.close()


def test_caller_left_behind_by_a_long_sampling_is_told_so(memoize, small_cache):
    model = Model(samples=True)
    stream = memoize(
        lambda x: (yield from ((item, bytes(200_000)) for item in model.generate(x))), small_cache
    )
    first, slow = stream(10), stream(10)
    assert next(first) == next(slow)
    assert len(list(first)) == 9
    with pytest.raises(sc.StreamLost, match="bytes behind"):
        next(slow)


def test_unsupported_item_is_an_error(memoize, cache):
    with pytest.raises(TypeError, match="not a supported type"):
        list(memoize(lambda x: (yield object()))(0))
    assert len(cache) == 0


@pytest.mark.parametrize("is_hit", [False, True])
@pytest.mark.parametrize("method", ["send", "throw"])
def test_sending_or_throwing_in_is_refused(memoize, method, is_hit):
    stream = memoize(Model().generate)
    if is_hit:
        list(stream(3))
    next(caller := stream(3))
    with pytest.raises(TypeError, match=f"cannot {method}"):
        getattr(caller, method)(KeyError())


def test_closing_the_cache_does_not_end_a_stream(memoize, cache):
    next(caller := memoize(Model().generate)(3))
    cache.close()
    assert list(caller) == [1, 2]
