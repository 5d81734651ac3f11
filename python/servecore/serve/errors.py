"""The service's own error, and error texts that are safe to send to a client."""

from servecore.errors import Error

_MAX_MESSAGE_LENGTH = 2000


class PermissionDenied(Error, PermissionError):
    """The server's settings do not allow this request."""


def message_of(error: Exception) -> str:
    """Return an error's message, shortened if it is long.

    The middle is what gets cut, because a message may quote a request and then give the cause.
    """
    text, half = str(error) or type(error).__name__, _MAX_MESSAGE_LENGTH // 2
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]} ... {text[-half:]}"


def brief(value: object) -> str:
    """Quote the start of a value that a client sent, which may be huge."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return repr(value[:80] + "..." if isinstance(value, str) and len(value) > 80 else value)[:100]
