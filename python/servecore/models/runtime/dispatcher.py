"""Routes a request to a loaded version of its model, even while versions are being swapped."""

from collections.abc import Callable

from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.lifecycle.states import Version
from servecore.models.runtime.lookup import look_up
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.request import (
    NO_OPTIONS,
    Inputs,
    Names,
    Outputs,
    Parameters,
    options_from,
)

# Finds the loaded version for a model name and version. The result may be retired at any moment.
Route = Callable[[str, Version], LoadedVersion]


class Dispatcher:
    """Runs a request in two calls, so that a cache hit needs no asyncio task.

    Call `look_up` first. If it returns a `PendingRequest`, pass that to `run` or `async_run`.
    """

    def __init__(self, route: Route) -> None:
        self._route = route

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

    def run(self, request: PendingRequest, version: Version) -> Outputs:
        """Run a miss. `version` is what was passed to `look_up`, in case the lookup is repeated."""
        if isinstance(held := self._acquire(request, version), Outputs):
            return held
        try:
            return held.run()
        finally:
            held.release()

    async def async_run(
        self, request: PendingRequest, version: Version, queue_limit: int | None
    ) -> Outputs:
        if isinstance(held := self._acquire(request, version), Outputs):
            return held
        try:
            return await held.async_run(queue_limit)
        finally:
            held.release()

    def _acquire(self, request: PendingRequest, version: Version) -> Outputs | PendingRequest:
        """Hold the request's versions. If one was retired, look the request up on its successor."""
        while not request.try_acquire():
            successor = self._route(request.loaded.name, version)
            found = look_up(successor, request.inputs, request.options, request.fresh)
            if isinstance(found, Outputs):
                return found
            request = found
        return request
