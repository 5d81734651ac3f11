"""Running a function through single flight changes neither its errors nor its context."""

import asyncio
import contextvars
import inspect
import threading
import traceback

import pytest
from waiting import DEADLINE

import servecore as sc
from servecore.cache.singleflight.flight import Flight


@pytest.fixture(params=["memoize", "memoize_rows"])
def decorate(request, cache):
    return cache.memoize if request.param == "memoize" else cache.memoize_rows("xs")


@pytest.mark.parametrize("error", [StopIteration(3), KeyError("k"), KeyboardInterrupt()], ids=repr)
def test_error_reaches_the_caller_unchanged_and_frees_the_key(decorate, threads, error):
    errors = [error]

    @decorate
    def flaky(xs):
        if errors:
            raise errors.pop().with_traceback(None)
        return xs

    with pytest.raises(type(error)) as raised:
        flaky([1])
    assert raised.value is error
    assert (error.__context__, error.__cause__) == (None, None)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    assert frames[-1].f_code.co_name == "flaky"
    assert not any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames)
    assert threads.start(flaky, [1]).result() == [1]


def test_function_runs_in_its_callers_context(decorate):
    trace = contextvars.ContextVar("trace")

    @decorate
    def read_and_set(xs):
        seen = trace.get()
        trace.set("inner")
        return [seen]

    trace.set("outer")
    assert (read_and_set([1]), trace.get()) == (["outer"], "inner")


def test_abandoned_leader_frees_its_key_when_it_is_collected(decorate, threads):
    class Suspend:
        def __await__(self):
            yield

    waits = [Suspend()]

    @decorate
    async def echo(xs):
        if waits:
            await waits.pop()
        return xs

    abandoned = echo([1])
    contextvars.copy_context().run(abandoned.send, None)
    del abandoned  # closes the coroutine, in another context than the one it ran in
    assert threads.start(lambda: asyncio.run(echo([1]))).result() == [1]


def test_each_level_of_recursion_costs_only_a_few_frames(decorate):
    @decorate
    def count_down(xs):
        return [0] if xs == [0] else [count_down([xs[0] - 1])[0] + 1]

    assert count_down([150]) == [150]


def test_stop_iteration_from_a_flatten_reaches_leader_and_follower_unchanged(
    decorate, threads, monkeypatch
):
    class Empty:
        pass

    sc.register_node(Empty, lambda value: next(iter(())), lambda tree: Empty())
    release = threading.Event()
    make = decorate(lambda xs: release.wait(DEADLINE) and [Empty()])
    calls = []
    for _ in range(2):
        calls.append(threads.start(make, [1]))
        threads.settle()
    finish = Flight.finish

    def let_the_follower_raise_first(flight):
        finish(flight)
        if flight.error is not None:
            calls[1].exception()

    monkeypatch.setattr(Flight, "finish", let_the_follower_raise_first)
    release.set()
    assert [type(call.exception()) for call in calls] == [StopIteration] * 2


def test_runtime_error_from_a_flattens_own_generator_stays_one(decorate):
    class Empty:
        pass

    sc.register_node(Empty, lambda value: list(next(iter(())) for _ in "a"), lambda tree: Empty())  # noqa: C400
    with pytest.raises(RuntimeError, match="generator raised StopIteration"):
        decorate(lambda xs: [Empty()])([1])
