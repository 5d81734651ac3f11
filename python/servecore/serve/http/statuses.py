"""The HTTP status of each error."""

from servecore.errors import (
    DeadlineExceeded,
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


class HttpError(Exception):
    """A failure that only HTTP has a status for. With `closes`, the connection must be closed."""

    def __init__(self, status: int, message: str, *, closes: bool = False) -> None:
        super().__init__(message)
        self.status, self.closes = status, closes


def status_of(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
