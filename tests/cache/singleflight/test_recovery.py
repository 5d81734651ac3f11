"""A computation whose leader is interrupted, stalled or left behind holds nobody up."""

import asyncio
import contextvars
import gc
import os
import random
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from waiting import DEADLINE

from servecore.cache.singleflight import flight


class Alarm(BaseException):
    pass


@pytest.mark.parametrize("rows", [False, True])
def test_exception_from_a_signal_handler_leaves_no_computation_pending(cache, rows):
    def ring(*_):
        raise Alarm

    identity = (cache.memoize_rows("x") if rows else cache.memoize)(lambda x: x)
    delays, interrupted = random.Random(0), []
    previous = signal.signal(signal.SIGALRM, ring)
    gc.disable()  # an alarm inside a library's gc callback would be reported as unraisable
    try:
        for x in ([n] for n in range(3000)):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 60e-6))
                identity(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Alarm:
                interrupted.append(x)
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous)

    answers = []
    other = threading.Thread(target=lambda: answers.extend(map(identity, interrupted)), daemon=True)
    other.start()
    other.join(DEADLINE)
    assert interrupted
    assert answers == interrupted


def test_caller_takes_over_from_a_task_whose_loop_has_stopped(cache):
    key = cache.key(1, model="m")
    stopped = asyncio.new_event_loop()
    task = stopped.create_task(cache.aget_or_compute(key, asyncio.Event().wait))
    stopped.run_until_complete(asyncio.sleep(0))

    assert asyncio.run(asyncio.wait_for(cache.aget_or_compute(key, lambda: 5), DEADLINE)) == 5
    task.cancel()
    stopped.run_until_complete(asyncio.wait([task]))
    stopped.close()


def test_threads_do_not_starve_the_task_that_they_wait_for(cache, monkeypatch):
    monkeypatch.setattr(flight, "_THREAD_TIMEOUT_SECONDS", 0.01)
    key = cache.key(1, model="m")

    async def main(pool):
        loop = asyncio.get_running_loop()

        async def compute():
            waiter = loop.run_in_executor(pool, cache.get_or_compute, key, lambda: 5)
            return await loop.run_in_executor(pool, int) + await waiter

        return await asyncio.wait_for(cache.aget_or_compute(key, compute), DEADLINE)

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(main(pool)) == 5


def test_pool_thread_that_a_computation_started_may_ask_for_its_key(cache, monkeypatch):
    monkeypatch.setattr(flight, "_THREAD_TIMEOUT_SECONDS", 0.01)
    key = cache.key(1, model="m")

    async def main(pool):
        started, done = asyncio.Event(), asyncio.Event()

        async def compute():
            pool.submit(int).result()  # the thread starts here, and may inherit this context
            started.set()
            await done.wait()
            return 5

        leader = asyncio.create_task(cache.aget_or_compute(key, compute))
        await started.wait()
        other = await asyncio.wrap_future(pool.submit(cache.get_or_compute, key, lambda: 5))
        done.set()
        return other, await leader

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(main(pool)) == (5, 5)


def test_recursion_through_threads_is_an_error(cache):
    @cache.memoize
    def forever():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, forever).result()

    with pytest.raises(RecursionError, match="called itself"):
        forever()


def test_batch_may_call_itself_on_some_of_its_rows(cache):
    @cache.memoize_rows("texts")
    def lengths(texts):
        if len(texts) > 2:
            return lengths(texts[:2]) + lengths(texts[2:])
        return [len(text) for text in texts]

    assert lengths(["a", "bb", "ccc", "dddd", "e"]) == [1, 2, 3, 4, 1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_a_computation_is_not_part_of_it(cache):
    parent = os.getpid()

    @cache.memoize
    def answer():
        if os.getpid() != parent:
            return 7
        if (child := os.fork()) == 0:
            try:
                os._exit(answer())
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert answer() == 7


def test_closing_the_cache_does_not_lose_a_finished_answer(cache):
    assert cache.get_or_compute(cache.key(1, model="m"), lambda: cache.close() or 5) == 5
    assert cache.closed


def test_shared_failure_does_not_collect_every_waiters_frames(cache):
    @cache.memoize
    async def fail():
        await asyncio.sleep(0)
        raise KeyError

    async def main():
        return await asyncio.gather(*(fail() for _ in range(100)), return_exceptions=True)

    assert len(traceback.extract_tb(asyncio.run(main())[-1].__traceback__)) < 10
