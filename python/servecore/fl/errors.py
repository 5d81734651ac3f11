"""The errors of federated learning. It also raises those of `servecore.rpc`."""

from typing import Any

from servecore.errors import Error
from servecore.fl.records import Round


class UpdateRefused(Error, ValueError):
    """The coordinator refused an update. `reason` names the field of `Stats` that counts it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, str(self)), vars(self)


class RoundFailed(Error, RuntimeError):
    """A round failed, and the model is unchanged. `round` is its entry in the history."""

    def __init__(self, round: Round) -> None:
        absences = "".join(f"\n  {name}: {why}" for name, why in round.missing.items())
        super().__init__(f"round {round.number} failed: {round.failure}{absences}")
        self.round = round

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.round,), vars(self)
