"""The wrappers that `Cache.memoize_rows` returns."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from servecore import _core
from servecore._core import Key
from servecore.cache.memoize.call_site import Site
from servecore.cache.memoize.call_spec import is_async
from servecore.cache.memoize.rows.arguments import Args, Kwargs, RowArguments
from servecore.cache.memoize.rows.audit import Audit
from servecore.cache.memoize.rows.missing import MissingRows
from servecore.cache.singleflight.claims import NO_CLAIMS
from servecore.cache.singleflight.flight import Flight

Others = dict[Flight, list[Key]]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RowOptions:
    names: tuple[str, ...]
    mask: str | None
    ttl: float | None
    audit: Audit


def wrap_rows(site: Site, function: Callable[..., Any], *, options: RowOptions) -> Any:
    arguments = RowArguments(site, options.names, options.mask)
    auditing = options.audit.share > 0

    def memoized(*args: Any, **kwargs: Any) -> Any:
        batch = arguments.look_up(args, kwargs)
        if not auditing and (output := batch.output()) is not None:
            return output
        return _Call(site, function, arguments, options, batch, args, kwargs).finish()

    async def async_memoized(*args: Any, **kwargs: Any) -> Any:
        batch = arguments.look_up(args, kwargs)
        if not auditing and (output := batch.output()) is not None:
            return output
        return await _Call(site, function, arguments, options, batch, args, kwargs).async_finish()

    return async_memoized if is_async(function) else memoized


@dataclasses.dataclass(frozen=True, slots=True)
class _Call:
    """A call that needs the function. The two `finish` methods differ only in how they wait."""

    site: Site
    function: Callable[..., Any]
    arguments: RowArguments
    options: RowOptions
    batch: _core.Batch
    args: Args
    kwargs: Kwargs

    def finish(self) -> Any:
        if self.batch.rows == 0:
            return self._run([])
        missing = MissingRows(self.batch, self.options.ttl)
        audited = self._sample(missing)
        while missing.keys():
            for other, keys in self._lead(missing, missing.keys()).items():
                if other.wait():
                    missing.receive(other, keys)
                else:
                    self._lead(missing, keys, alone=True)
        output = self.batch.output()
        if audited:
            self.options.audit.judge(self.site, output, audited, self._run(audited))
        return output

    async def async_finish(self) -> Any:
        if self.batch.rows == 0:
            return await self._run([])
        missing = MissingRows(self.batch, self.options.ttl)
        audited = self._sample(missing)
        while missing.keys():
            for other, keys in (await self._async_lead(missing, missing.keys())).items():
                if await other.async_wait():
                    missing.receive(other, keys)
                else:
                    await self._async_lead(missing, keys, alone=True)
        output = self.batch.output()
        if audited:
            self.options.audit.judge(self.site, output, audited, await self._run(audited))
        return output

    def _lead(self, missing: MissingRows, keys: Collection[Key], *, alone: bool = False) -> Others:
        """Compute the keys that nobody else is computing, and return who has the rest."""
        flight = Flight()
        try:
            with flight:
                others = flight.claim(keys, alone=alone)
                if remote := self.site.cache._remote:
                    wanted = missing.stored_as(flight.keys)
                    missing.adopt(remote, self.site, wanted, remote.fetch(list(wanted)))
                # Our claims end before we wait for other processes', so no two wait for each other.
                claims = self.site.cache._claims()
                with claims.taking(flight.keys) if claims else NO_CLAIMS as busy:
                    if rows := missing.start(flight.keys, without=busy):
                        missing.deliver(flight, self._run(rows))
                if claims and busy:
                    claims.wait(busy)
                    if rows := missing.start(busy):
                        missing.deliver(flight, self._run(rows))
                return others
        finally:
            flight.land()

    async def _async_lead(
        self, missing: MissingRows, keys: Collection[Key], *, alone: bool = False
    ) -> Others:
        flight = Flight(in_task=True)
        try:
            with flight:
                others = flight.claim(keys, alone=alone)
                if remote := self.site.cache._remote:
                    wanted = missing.stored_as(flight.keys)
                    missing.adopt(remote, self.site, wanted, await remote.async_fetch(list(wanted)))
                claims = self.site.cache._claims()
                with claims.taking(flight.keys) if claims else NO_CLAIMS as busy:
                    if rows := missing.start(flight.keys, without=busy):
                        missing.deliver(flight, await self._run(rows))
                if claims and busy:
                    await claims.async_wait(busy)
                    if rows := missing.start(busy):
                        missing.deliver(flight, await self._run(rows))
                return others
        finally:
            flight.land()

    def _sample(self, missing: MissingRows) -> list[int]:
        return self.options.audit.sample(missing.hits()) if self.options.audit.share else []

    def _run(self, rows: list[int]) -> Any:
        """Call the function on these rows, whose numbers rise."""
        if len(rows) == self.batch.rows:
            return self.function(*self.args, **self.kwargs)
        args, kwargs = self.arguments.select(self.args, self.kwargs, rows)
        return self.function(*args, **kwargs)
