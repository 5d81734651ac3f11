"""The gRPC status of each error."""

import logging

from grpc import StatusCode

from servecore.errors import (
    DeadlineExceeded,
    Error,
    InferenceError,
    InvalidConfig,
    InvalidRequest,
    ModelNotFound,
    ModelUnavailable,
)
from servecore.serve.errors import PermissionDenied, message_of

log = logging.getLogger("servecore")

_CODES = {
    InvalidRequest: StatusCode.INVALID_ARGUMENT,
    InvalidConfig: StatusCode.INVALID_ARGUMENT,
    PermissionDenied: StatusCode.PERMISSION_DENIED,
    ModelNotFound: StatusCode.NOT_FOUND,
    ModelUnavailable: StatusCode.UNAVAILABLE,
    DeadlineExceeded: StatusCode.UNAVAILABLE,  # the `timeout` parameter, as in Triton
}
# A client refuses a status of over 8 KiB, and a byte of its message may be escaped as three.
_MAX_MESSAGE_BYTES = 2400


class GrpcError(Exception):
    """A failure with its status."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


def as_grpc_error(error: Exception) -> GrpcError:
    """Also logs the error, if it is the server's fault."""
    if isinstance(error, GrpcError):
        return error
    code, message = _code_of(error), message_of(error)
    if code is StatusCode.INTERNAL:
        traceback = None if isinstance(error, Error) else error
        log.error("a gRPC request failed: %r", message, exc_info=traceback)
    data, half = message.encode(errors="backslashreplace"), _MAX_MESSAGE_BYTES // 2
    if len(data) > _MAX_MESSAGE_BYTES:
        data = b"%b ... %b" % (data[:half], data[-half:])
    return GrpcError(code, data.decode(errors="ignore"))


def _code_of(error: Exception) -> StatusCode:
    if isinstance(error, InferenceError):  # gRPC has all of Triton's names but one
        name = "UNIMPLEMENTED" if error.code == "UNSUPPORTED" else error.code
        return StatusCode.__members__.get(name, StatusCode.INTERNAL)
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(codes, StatusCode.INTERNAL)
