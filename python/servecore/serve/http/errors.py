"""The HTTP status and message of each failure."""

from servecore.errors import (
    InvalidConfig,
    InvalidRequest,
    ModelNotFound,
    ModelUnavailable,
)


class Refusal(Exception):
    """A request that HTTP itself has a status for."""

    def __init__(self, status: int, message: str, *, closes: bool = False) -> None:
        super().__init__(message)
        self.status, self.closes = status, closes  # the connection cannot carry another request


_STATUSES = {InvalidRequest: 400, InvalidConfig: 400, ModelNotFound: 404, ModelUnavailable: 503}
_LONGEST_MESSAGE = 2000


def status_of(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def message_of(error: Exception) -> str:
    """Any layer may have quoted the request. The cause is at one end or the other."""
    text, half = str(error) or type(error).__name__, _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


def brief(value: object) -> str:
    """Quote what a client sent, which may be huge."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return repr(value[:80] + "..." if isinstance(value, str) and len(value) > 80 else value)[:100]
