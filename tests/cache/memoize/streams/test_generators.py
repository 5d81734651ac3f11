"""Plain generators: return values, threads and identity."""

import inspect
import itertools
import threading

import pytest
from waiting import DEADLINE

from servecore.cache.memoize.streams import producers


def drain(generator):
    """Return the items and the return value."""
    items = []
    while True:
        try:
            items.append(next(generator))
        except StopIteration as stop:
            return items, stop.value


def test_every_caller_gets_the_return_value(cache):
    runs = itertools.count()

    @cache.memoize
    def chat(prompt):
        yield prompt
        return {"run": next(runs)}

    assert inspect.isgeneratorfunction(chat)
    next(first := chat("a"))
    assert drain(chat("a")) == drain(chat("a")) == (["a"], {"run": 0})
    assert drain(first) == ([], {"run": 0})


def test_threads_follow_one_run(cache, threads):
    release, runs = threading.Event(), itertools.count()

    @cache.memoize
    def chat():
        yield (run := next(runs))
        release.wait(DEADLINE)
        yield from range(run, 50)

    calls = [threads.start(lambda: list(chat())) for _ in range(6)]
    threads.settle()
    release.set()
    assert [call.result() for call in calls] == [[0, *range(50)]] * 6
    assert next(runs) == 1


def test_stalled_first_caller_does_not_hold_up_another_thread(cache, threads, monkeypatch):
    monkeypatch.setattr(producers, "_PATIENCE_SECONDS", 0.01)
    runs = itertools.count()
    chat = cache.memoize(lambda: (yield from [next(runs)] * 3))
    next(stalled := chat())
    assert threads.start(lambda: list(chat())).result() == [0, 0, 0]
    assert list(stalled) == [0, 0]


def test_interrupt_reaches_only_the_caller_that_was_running_the_generator(cache):
    interrupts = [KeyboardInterrupt()]

    @cache.memoize
    def chat():
        yield 1
        if interrupts:
            raise interrupts.pop()
        yield 2

    first, follower = chat(), chat()
    assert next(first) == next(follower)
    with pytest.raises(KeyboardInterrupt):
        next(follower)
    assert list(first) == [2]


def test_generator_may_call_itself_but_not_with_the_same_arguments(cache):
    @cache.memoize
    def count_down(n, step):
        yield n
        if n:
            yield from count_down(n - step, step)

    assert list(count_down(20, 1)) == list(range(20, -1, -1))
    with pytest.raises(RecursionError, match="same arguments"):
        list(count_down(1, 0))


def test_function_that_became_a_generator_does_not_read_its_old_entries(cache):
    def words():
        return ["ab", "cd"]

    assert cache.memoize(model="m", version=1)(words)() == ["ab", "cd"]

    def words():
        yield from ["ab", "cd"]

    assert list(cache.memoize(model="m", version=1)(words)()) == ["ab", "cd"]


def test_methods_and_callable_objects_stream(cache):
    class Chat:
        def __init__(self, name):
            self.name = name

        def __call__(self):
            yield self.name

        method = cache.memoize(__call__)

    a, b = Chat("a"), Chat("b")
    assert [*a.method(), *b.method(), *a.method(), *cache.memoize(b)()] == ["a", "b", "a", "b"]
    assert Chat.method.cache_info().hits == 1
