"""The wrappers that `Cache.memoize` returns for generator functions.

They are generator functions themselves, so nothing happens until the first item is asked for.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from functools import partial
from typing import Any

from servecore._core import Key
from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async_generator
from servecore.cache.memoize.changes import watch_call
from servecore.cache.memoize.streams.audit import StreamAudit
from servecore.cache.memoize.streams.call import Call
from servecore.cache.memoize.streams.producers import InlineStream, TaskStream, ThreadStream
from servecore.cache.memoize.streams.reader import END, Reader
from servecore.cache.memoize.streams.stream import Stream
from servecore.cache.singleflight.flight import running_loop
from servecore.cache.singleflight.steps import run_async, run_blocking
from servecore.values.cuda_streams import Streams


def wrap_stream(
    site: CallSite, function: Callable[..., Any], *, ttl: float | None, audit: Audit
) -> Any:
    is_async = is_async_generator(function)
    start = _start_async if is_async else ThreadStream

    def look_up(args: Any, kwargs: Any) -> tuple[list[Any], Any, Reader | StreamAudit | None]:
        """Return a hit's items, last first, and its return value. Or else return what to read."""
        found = site.look_up(args, kwargs)
        if type(found) is not Key and not (audit.share and audit.draw()):
            return found[0][::-1], found[1], None
        new_generator = partial(function, *args, **kwargs)
        is_current = watch_call(site, args, kwargs, partial(site.digest, args, kwargs))
        assert is_current is not None
        if type(found) is not Key:
            return [], None, StreamAudit(site, audit, found, new_generator(), is_current)
        call = Call(site, new_generator, is_current, found, ttl)
        return [], None, Reader(call, start, in_task=is_async)

    def refusal(method: str) -> TypeError:
        return TypeError(
            f"cannot {method} into {site.spec.name}: it is memoized, so its items may be a replay "
            "or shared with other callers. Call its __wrapped__ instead."
        )

    def memoized(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        items, result, reader = look_up(args, kwargs)
        streams = Streams()
        try:
            while items or reader:
                item = run_blocking(reader.next_item()) if reader else streams.carry(items.pop())
                if reader and item is END:
                    return reader.result
                try:
                    sent = yield item
                except Exception as error:
                    raise refusal("throw an exception") from error
                if sent is not None:
                    raise refusal("send a value")
            return streams.carry(result)
        finally:
            if reader:
                run_blocking(reader.close())

    async def async_memoized(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        items, _, reader = look_up(args, kwargs)
        streams = Streams()
        try:
            while items or reader:
                item = await run_async(reader.next_item()) if reader else streams.carry(items.pop())
                if item is END:
                    return
                try:
                    sent = yield item
                except Exception as error:
                    raise refusal("throw an exception") from error
                if sent is not None:
                    raise refusal("send a value")
        finally:
            if reader:
                await run_async(reader.close())

    return async_memoized if is_async else memoized


def _start_async(call: Call) -> Stream:
    loop = running_loop()
    return InlineStream(call) if loop is None else TaskStream(call, loop)
