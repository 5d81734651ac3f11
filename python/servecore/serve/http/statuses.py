"""The HTTP status of each error."""

from servecore.errors import (
    DeadlineExceeded,
    InferenceError,
    InvalidConfig,
    InvalidRequest,
    ModelNotFound,
    ModelUnavailable,
)
from servecore.serve.errors import PermissionDenied

_STATUSES = {
    InvalidRequest: 400,
    InvalidConfig: 400,
    PermissionDenied: 403,
    ModelNotFound: 404,
    ModelUnavailable: 503,
    DeadlineExceeded: 503,  # as in Triton
}
_MODEL_STATUSES = {  # by `InferenceError.code`
    "UNKNOWN": 400,
    "ALREADY_EXISTS": 400,
    "CANCELLED": 400,
    "NOT_FOUND": 404,
    "UNSUPPORTED": 501,
    "UNAVAILABLE": 503,
}


class HttpError(Exception):
    """A failure that only HTTP has a status for. With `closes`, the connection must be closed."""

    def __init__(self, status: int, message: str, *, closes: bool = False) -> None:
        super().__init__(message)
        self.status, self.closes = status, closes


def status_of(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, InferenceError):
        return _MODEL_STATUSES.get(error.code, 500)
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
