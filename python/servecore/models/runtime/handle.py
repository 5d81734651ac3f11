"""What `Repository.acquire` returns."""

from servecore.models.lifecycle.loaded_version import Handle
from servecore.models.runtime.dispatcher import Dispatcher
from servecore.models.runtime.request import Inputs, Names, Outputs, Parameters, schedule_from


class ModelHandle(Handle):
    """Holds one version of a repository's model, so that several requests get the same weights.

    A handle on an ensemble holds only the ensemble itself. Each request runs on the versions of
    its members that are being served at that time.
    """

    __slots__ = ()

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Names = None,
        parameters: Parameters = None,
        fresh: bool = False,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Outputs:
        schedule, dispatcher = schedule_from(timeout, priority), self._dispatcher()
        found = dispatcher.look_up(self.name, None, inputs, outputs, parameters, fresh)
        return found if isinstance(found, Outputs) else dispatcher.run(found, None, schedule)

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Names = None,
        parameters: Parameters = None,
        fresh: bool = False,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Outputs:
        schedule, dispatcher = schedule_from(timeout, priority), self._dispatcher()
        found = dispatcher.look_up(self.name, None, inputs, outputs, parameters, fresh)
        if isinstance(found, Outputs):
            return found
        found.copy_inputs()
        return await dispatcher.async_run(found, None, schedule)

    def _dispatcher(self) -> Dispatcher:
        """A miss takes holds of its own, because the handle may be released while it runs."""
        return Dispatcher(lambda name, version: self._loaded_version(), self._holder)
