"""Identical requests that arrive together run the function once."""

import asyncio
import inspect
import itertools
import threading

import numpy as np
import pytest
from waiting import DEADLINE

CROWD = 20


class Model:
    """Blocks until released. Its answer holds the number of the call that computed it."""

    def __init__(self):
        self.calls, self.size, self.error = 0, 4, None
        self.entered, self.release = threading.Event(), threading.Event()

    def enter(self):
        self.calls += 1
        self.entered.set()
        return self.calls

    def answer(self, call):
        if self.error:
            raise self.error
        return np.full((1, self.size), call)

    def compute(self):
        call = self.enter()
        assert self.release.wait(DEADLINE)
        return self.answer(call)

    async def acompute(self):
        call = self.enter()
        while not self.release.is_set():
            await asyncio.sleep(0.001)
        return self.answer(call)


@pytest.fixture
def model():
    model = Model()
    yield model
    model.release.set()


@pytest.fixture(params=["get_or_compute", "memoize", "memoize_rows"])
def cached(request, small_cache):
    """Put a function without arguments, plain or async, behind each kind of single flight."""

    def cached(compute):
        is_async = inspect.iscoroutinefunction(compute)
        if request.param == "get_or_compute":
            method = small_cache.aget_or_compute if is_async else small_cache.get_or_compute
            return lambda: method(small_cache.key("request", model="m"), compute)

        async def awaiting(batch):
            return await compute()

        function = awaiting if is_async else lambda batch: compute()
        # One name and one version make the plain and the async function one identity.
        function.__name__ = function.__qualname__ = "predict"
        names = ["batch"] if request.param == "memoize_rows" else []
        wrapper = getattr(small_cache, request.param)(*names, model="m", version=1)(function)
        return lambda: wrapper(["request"])

    return cached


async def start_tasks(ask, count):
    tasks = [asyncio.ensure_future(ask()) for _ in range(count)]
    for _ in range(5):
        await asyncio.sleep(0)
    return tasks


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, DEADLINE))


@pytest.fixture(
    params=[
        pytest.param("threads", marks=pytest.mark.slow),
        "tasks",
        "thread then tasks",
        "task then threads",
    ]
)
def crowd(request, cached, model, threads):
    """Make CROWD identical requests at once, and return what each got or raised."""
    ask, aask = cached(model.compute), cached(model.acompute)
    thread_count = {"threads": CROWD, "tasks": 0}.get(request.param, CROWD // 2)

    async def crowd():
        tasks = await start_tasks(aask, request.param.startswith("task"))
        calls = [threads.start(ask) for _ in range(thread_count)]
        threads.settle()
        tasks += await start_tasks(aask, CROWD - len(tasks) - len(calls))
        model.release.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        return outcomes + [call.exception() or call.result() for call in calls]

    return lambda: run(crowd())


@pytest.mark.parametrize("size", [4, 40_000], ids=["stored", "too large to store"])
def test_crowd_runs_the_function_once_and_each_owns_its_answer(crowd, model, small_cache, size):
    model.size = size
    answers = crowd()
    assert (model.calls, len(answers), len(small_cache)) == (1, CROWD, size == 4)
    for answer in answers:
        assert answer.shape == (1, size)
        assert (answer == 1).all()
        answer[:] = 0
    assert small_cache.stats().lookups == CROWD


def test_failure_reaches_every_waiter_and_is_not_cached(crowd, cached, model):
    model.error = OSError("the model is down")
    assert [repr(outcome) for outcome in crowd()] == [repr(model.error)] * CROWD
    model.error = None
    assert cached(model.compute)()[0, 0] == 2


def test_hit_does_not_compute(cached, model):
    model.release.set()
    ask, aask = cached(model.compute), cached(model.acompute)
    assert [ask()[0, 0], ask()[0, 0], run(aask())[0, 0]] == [1, 1, 1]


def test_leader_changing_its_answer_does_not_reach_the_waiters(cached, model):
    model.size, aask = 40_000, cached(model.acompute)

    async def scribble():
        (await aask())[:] = 0

    async def main():
        tasks = await start_tasks(scribble, 1) + await start_tasks(aask, 1)
        model.release.set()
        return await asyncio.gather(*tasks)

    assert (run(main())[1] == 1).all()


@pytest.mark.parametrize(("cancelled", "calls"), [(0, 2), (1, 1)], ids=["leader", "waiter"])
def test_cancelling_one_caller_leaves_the_others_unharmed(cached, model, threads, cancelled, calls):
    async def main():
        tasks = await start_tasks(cached(model.acompute), 10)
        in_thread = threads.start(cached(model.compute))
        threads.settle()
        victim = tasks.pop(cancelled)
        victim.cancel()
        await asyncio.wait([victim])
        assert victim.cancelled()
        model.release.set()
        return [*await asyncio.gather(*tasks), in_thread.result()]

    assert [answer[0, 0] for answer in run(main())] == [calls] * 10
    assert model.calls == calls


def test_waiter_whose_loop_has_closed_does_not_harm_the_leader(cached, model, threads):
    leader = threads.start(cached(model.compute))
    assert model.entered.wait(DEADLINE)
    run(start_tasks(cached(model.acompute), 2))
    model.release.set()
    assert (leader.result()[0, 0], model.calls) == (1, 1)


@pytest.mark.parametrize("forget", [lambda c: c.invalidate("m"), lambda c: c.clear()])
def test_caller_after_an_invalidation_does_not_join(cached, model, small_cache, forget):
    aask = cached(model.acompute)

    async def main():
        tasks = await start_tasks(aask, 2)
        forget(small_cache)
        tasks += await start_tasks(aask, 2)
        model.release.set()
        return [*await asyncio.gather(*tasks), await aask()]

    assert [answer[0, 0] for answer in run(main())] == [1, 1, 2, 2, 2]


def test_function_that_calls_itself_gets_an_error(cached, threads):
    depth = itertools.count()
    ask = cached(lambda: ask() if next(depth) < 5 else ["deep"])
    assert isinstance(threads.start(ask).exception(), RecursionError)


@pytest.mark.parametrize(
    "call", [lambda ask: ask(), lambda ask: asyncio.gather(ask())], ids=["directly", "in a subtask"]
)
def test_coroutine_that_calls_itself_gets_an_error(cached, call):
    async def compute():
        return await call(aask)

    aask = cached(compute)
    with pytest.raises(RecursionError):
        run(aask())


def test_plain_caller_never_waits_on_its_own_threads_loop(cached, model, threads):
    async def main():
        [leader] = await start_tasks(cached(model.acompute), 1)
        answer = cached(lambda: np.full((1, 4), 7))()
        model.release.set()
        await leader
        return answer

    assert threads.start(run, main()).result()[0, 0] == 7


def test_different_requests_run_side_by_side(cache, threads):
    barrier = threading.Barrier(4)
    meet = cache.memoize(lambda n: (barrier.wait(DEADLINE), n)[1])
    assert threads.map(meet, range(4)) == [0, 1, 2, 3]


def test_threads_that_need_each_others_answers_do_not_hang(cache, threads):
    barrier, first_visits = threading.Barrier(2), {0, 1}

    @cache.memoize
    def mutual(n):
        if n in first_visits:
            first_visits.remove(n)
            barrier.wait(DEADLINE)
        return mutual(1 - n)

    calls = [threads.start(mutual, n) for n in range(2)]
    assert [type(call.exception()) for call in calls] == [RecursionError] * 2


def test_get_or_compute_shares_entries_with_get_and_put(cache, put_all):
    [held] = put_all(cache, ["held"], None)
    assert cache.get_or_compute(held, lambda: pytest.fail("must not run")) is None
    key = cache.key("new", model="m")
    assert cache.get_or_compute(key, lambda: "computed") == cache.get(key) == "computed"
