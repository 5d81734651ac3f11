"""Both decorators on `async def`, as frameworks see them."""

import asyncio
import inspect

import pytest
from waiting import DEADLINE


@pytest.fixture(params=["memoize", "memoize_rows"])
def decorate(request, cache):
    return cache.memoize if request.param == "memoize" else cache.memoize_rows("texts")


async def shout(texts: list[str], suffix: str = "!") -> list[str]:
    """Say it louder."""
    await asyncio.sleep(0)
    return [text.upper() + suffix for text in texts]


def shout_and_wait(texts: list[str], suffix: str = "!") -> list[str]:
    return asyncio.run(shout(texts, suffix))


def stream(texts):
    yield from texts


async def astream(texts):
    yield texts


def test_wrapper_is_a_coroutine_function_with_the_same_signature(decorate):
    wrapper = decorate(shout)
    assert inspect.iscoroutinefunction(wrapper)
    assert inspect.signature(wrapper) == inspect.signature(shout)
    assert (wrapper.__name__, wrapper.__doc__) == ("shout", "Say it louder.")
    assert wrapper.__wrapped__ is shout


def test_answers_outlive_the_loop_that_computed_them(decorate):
    wrapper = decorate(shout)
    assert asyncio.run(wrapper(["a"])) == asyncio.run(wrapper(suffix="!", texts=["a"])) == ["A!"]
    assert asyncio.run(wrapper(["a"], "?")) == ["A?"]
    assert (wrapper.cache_info().hits, wrapper.cache_info().misses) == (1, 2)
    wrapper.cache_clear()
    asyncio.run(wrapper(["a"]))
    assert (wrapper.cache_info().hits, wrapper.cache_info().misses) == (0, 1)


def test_async_methods_of_two_instances_do_not_share(decorate):
    class Speaker:
        @decorate
        async def speak(self, texts):
            return [id(self)]

    speakers = [Speaker(), Speaker()] * 2
    assert inspect.iscoroutinefunction(speakers[0].speak)
    assert [asyncio.run(s.speak(["a"])) for s in speakers] == [[id(s)] for s in speakers]
    assert Speaker.speak.cache_info().hits == 2


def test_coroutine_that_never_runs_leaves_no_flight_behind(decorate):
    wrapper = decorate(shout)
    abandoned = wrapper(["a"])
    assert asyncio.run(asyncio.wait_for(wrapper(["a"]), DEADLINE)) == ["A!"]
    abandoned.close()


@pytest.mark.parametrize("function", [stream, astream])
def test_memoize_rows_refuses_a_generator_at_decoration(cache, function):
    with pytest.raises(TypeError, match="generator"):
        cache.memoize_rows("texts")(function)


@pytest.mark.parametrize("function", [shout, shout_and_wait])
def test_fastapi_serves_a_memoized_endpoint_unchanged(decorate, function):
    fastapi, httpx = pytest.importorskip("fastapi"), pytest.importorskip("httpx")

    endpoint = decorate(function)
    app, uncached = fastapi.FastAPI(), fastapi.FastAPI()
    app.post("/shout")(endpoint)
    uncached.post("/shout")(function)

    async def post():
        transport = httpx.ASGITransport(app=app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            return (await client.post("/shout", params={"suffix": "?"}, json=["hi"])).json()

    assert app.openapi() == uncached.openapi()
    assert [asyncio.run(post()) for _ in range(2)] == [["HI?"]] * 2
    assert endpoint.cache_info().hits == 1
