"""Routes a request to a loaded version of its model, even while versions are being swapped."""

from collections.abc import Callable, Coroutine
from typing import Any

from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.lifecycle.states import Version
from servecore.models.runtime.lookup import look_up
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.request import (
    NO_OPTIONS,
    NO_SCHEDULE,
    Inputs,
    Names,
    Outputs,
    Parameters,
    Schedule,
    options_from,
)
from servecore.values.cuda_streams import Streams

# Finds the loaded version for a model name and version. The result may be retired at any moment.
Route = Callable[[str, Version], LoadedVersion]


class Dispatcher:
    """Runs a request in two calls, so that a cache hit needs no asyncio task.

    Call `look_up` first. If it returns a `PendingRequest`, pass that to `run` or `async_run`. They
    take the same `version`, since the lookup is repeated if a version has been retired meanwhile.
    A retired version is still used if `holder` holds it.
    """

    def __init__(self, route: Route, holder: object = None) -> None:
        self._route, self._holder = route, holder

    def look_up(
        self,
        name: str,
        version: Version,
        inputs: Inputs,
        outputs: Names,
        parameters: Parameters,
        fresh: bool,
    ) -> Outputs | PendingRequest:
        plain = outputs is None and parameters is None
        options = NO_OPTIONS if plain else options_from(outputs, parameters)
        return look_up(self._route(name, version), inputs, options, fresh)

    def run(self, request: PendingRequest, version: Version, schedule: Schedule) -> Outputs:
        try:
            try:
                while not request.try_acquire(self._holder):
                    if isinstance(found := self._look_up_again(request, version), Outputs):
                        return found
                    request = found
                if schedule is not NO_SCHEDULE or request.loaded.model.would_queue():
                    request.copy_inputs()
                request.schedule = schedule
                return request.run()
            finally:
                request.release()
        except BaseException:  # again, in case an interrupt came while releasing
            request.release()
            raise

    def async_run(
        self, request: PendingRequest, version: Version, schedule: Schedule
    ) -> Coroutine[Any, Any, Outputs]:
        """Requires: the inputs will not change. See `PendingRequest.copy_inputs`."""
        return Streams().async_run(self._async_run, request, version, schedule)

    async def _async_run(
        self, request: PendingRequest, version: Version, schedule: Schedule
    ) -> Outputs:
        try:
            while not request.try_acquire(self._holder):
                if isinstance(found := self._look_up_again(request, version), Outputs):
                    return found
                request = found
            request.schedule = schedule
            return await request.async_run()
        finally:
            request.release()

    def _look_up_again(self, request: PendingRequest, version: Version) -> Outputs | PendingRequest:
        request.release()
        successor = self._route(request.loaded.name, version)
        return look_up(successor, request.inputs, request.options, request.fresh)
