"""Lets one test drive a generator and an async generator alike."""

import asyncio
import contextlib

import pytest
from waiting import DEADLINE


class Stepped:
    """An async generator as an iterator. Its loop runs only while an item is wanted."""

    def __init__(self, runner, generator):
        self._runner, self._generator = runner, generator

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._run(anext(self._generator))
        except StopAsyncIteration:
            raise StopIteration from None

    def send(self, value):
        return self._run(self._generator.asend(value))

    def throw(self, error):
        return self._run(self._generator.athrow(error))

    def close(self):
        self._run(self._generator.aclose())

    def _run(self, step):
        async def wait():
            async with asyncio.timeout(DEADLINE):
                return await step

        return self._runner.get_loop().run_until_complete(wait())


@pytest.fixture(params=["sync", "async"])
def memoize(request, cache):
    """Memoize a generator function of one argument, as it is or as an async one."""
    if request.param == "sync":
        yield lambda function, cache=cache, **options: cache.memoize(**options)(function)
        return

    def memoize(function, cache=cache, **options):
        @cache.memoize(**options)
        async def stream(x):
            with contextlib.closing(function(x)) as items:
                for item in items:
                    await asyncio.sleep(0)
                    yield item

        def call(x):
            return Stepped(runner, stream(x))

        call.cache_info, call.cache_clear = stream.cache_info, stream.cache_clear
        return call

    with asyncio.Runner() as runner:
        yield memoize
