"""Async generators: cancellation, event loops and a web framework."""

import asyncio
import inspect
import itertools

import pytest
from waiting import DEADLINE


async def collect(stream):
    return [item async for item in stream]


def run(main):
    return asyncio.run(asyncio.wait_for(main, DEADLINE))


@pytest.mark.parametrize("followers", [0, 3])
def test_cancelling_the_first_caller_stops_the_generator_only_if_it_is_alone(cache, followers):
    waiting, release, ends = asyncio.Event(), asyncio.Event(), []

    @cache.memoize
    async def chat():
        try:
            yield 1
            waiting.set()
            await release.wait()
            yield 2
        finally:
            ends.append(release.is_set())

    async def main():
        first, *others = (asyncio.create_task(collect(chat())) for _ in range(1 + followers))
        await waiting.wait()
        first.cancel()
        await asyncio.wait([first])
        release.set()
        return await asyncio.gather(*others)

    assert inspect.isasyncgenfunction(chat)
    assert run(main()) == [[1, 2]] * followers
    assert (ends, len(cache)) == (([True], 1) if followers else ([False], 0))


def test_generator_that_swallows_its_cancellation_is_not_stored(cache):
    waiting = asyncio.Event()

    @cache.memoize
    async def chat():
        yield 1
        waiting.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return

    async def main():
        task = asyncio.create_task(collect(chat()))
        await waiting.wait()
        return task  # the loop cancels every task as it shuts down

    run(main())
    assert len(cache) == 0


def test_generators_own_timeout_works(cache):
    @cache.memoize
    async def chat():
        async with asyncio.timeout(0.001):
            yield 1
            await asyncio.Event().wait()

    async def main():
        with pytest.raises(TimeoutError):
            await collect(chat())

    run(main())
    assert len(cache) == 0


def test_caller_finishes_although_the_first_callers_loop_has_stopped(cache):
    @cache.memoize
    async def chat():
        for item in range(3):
            yield item

    with asyncio.Runner() as runner:
        first = chat()
        assert runner.get_loop().run_until_complete(anext(first)) == 0
        assert run(collect(chat())) == [0, 1, 2]
        assert runner.run(collect(first)) == [1, 2]


def test_caller_on_another_running_loop_follows(cache):
    runs = itertools.count()

    @cache.memoize
    async def chat():
        for item in [next(runs)] * 3:
            yield item

    async def main():
        await anext(first := chat())
        return await asyncio.to_thread(run, collect(chat())), await collect(first)

    assert run(main()) == ([0, 0, 0], [0, 0])


def test_stream_works_without_asyncio(cache):
    @cache.memoize
    async def chat():
        yield 1

    for _ in range(2):
        with pytest.raises(StopIteration) as stop:
            collect(chat()).send(None)
        assert stop.value.value == [1]
    assert chat.cache_info().hits == 1


def test_starlette_streams_both_kinds(cache):
    from starlette.responses import StreamingResponse

    @cache.memoize
    def words():
        yield from "abc"

    @cache.memoize
    async def async_words():
        for word in "abc":
            yield word

    async def body(stream):
        sent = asyncio.Queue()
        await StreamingResponse(stream)({"type": "http"}, asyncio.Event().wait, sent.put)
        return b"".join(sent.get_nowait().get("body", b"") for _ in range(sent.qsize()))

    async def main(stream):
        return [*await asyncio.gather(body(stream()), body(stream())), await body(stream())]

    for stream in (words, async_words):
        assert run(main(stream)) == [b"abc"] * 3
        assert stream.cache_info().hits >= 1
