"""An audited replay, which runs the generator beside the stored items until they differ."""

from typing import Any

from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.changes import IsCurrent
from servecore.cache.memoize.streams.call import Entry
from servecore.cache.memoize.streams.reader import END
from servecore.cache.singleflight.steps import Step, Steps
from servecore.values.cuda_streams import Streams


class StreamAudit:
    """It is read as a `Reader` is. The caller gets the stored items, whatever the audit finds."""

    def __init__(
        self, site: CallSite, audit: Audit, entry: Entry, generator: Any, is_current: IsCurrent
    ) -> None:
        self._site, self._audit, self._generator = site, audit, generator
        self._is_current, self._streams = is_current, Streams()
        self._stored, self.result = entry[0][::-1], entry[1]

    def next_item(self) -> Steps[Any]:
        has_ended = not self._stored
        served = self._streams.carry(self.result if has_ended else self._stored.pop())
        streams = Streams()
        if self._generator is not None:
            ends_now, fresh = yield Step(_advance, _async_advance, self._generator)
            served = streams.carry(served)
            matches = ends_now == has_ended and self._audit.matches(served, fresh)
            if has_ended or not matches:
                yield from self.close()
                if self._is_current():
                    self._audit.report(
                        self._site,
                        1,
                        not matches,
                        what="a cached stream",
                        why="It may sample, or something that it depends on may have changed.",
                        stacklevel=4,  # the caller that iterates
                    )
        if has_ended:
            self.result = served
        return END if has_ended else served

    def close(self) -> Steps[None]:
        generator, self._generator = self._generator, None
        if generator is not None:
            yield Step(lambda: generator.close(), lambda: generator.aclose())


def _advance(generator: Any) -> tuple[bool, Any]:
    """Return whether the generator has ended, and its return value or else its next item."""
    try:
        return False, next(generator)
    except StopIteration as stop:
        return True, stop.value


async def _async_advance(generator: Any) -> tuple[bool, Any]:
    try:
        return False, await anext(generator)
    except StopAsyncIteration:
        return True, None
