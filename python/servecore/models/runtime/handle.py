"""What `Repository.acquire` returns."""

from servecore.models.lifecycle.loaded_version import Handle
from servecore.models.runtime.lookup import look_up
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.request import (
    Inputs,
    Names,
    Options,
    Outputs,
    Parameters,
    options_from,
)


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
    ) -> Outputs:
        found = self._look_up(inputs, options_from(outputs, parameters), fresh)
        if isinstance(found, Outputs):
            return found
        try:
            return found.run()
        finally:
            found.release()

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Names = None,
        parameters: Parameters = None,
        fresh: bool = False,
    ) -> Outputs:
        found = self._look_up(inputs, options_from(outputs, parameters), fresh)
        if isinstance(found, Outputs):
            return found
        try:
            found.copy_inputs()
            return await found.async_run()
        finally:
            found.release()

    def _look_up(self, inputs: Inputs, options: Options, fresh: bool) -> Outputs | PendingRequest:
        """A returned miss has its own holds, because the handle may be released while it runs."""
        while True:
            found = look_up(self._loaded_version(), inputs, options, fresh)
            if isinstance(found, Outputs) or found.try_acquire(is_held=True):
                return found
