"""The parameter server's own error. It also raises those of `servecore.rpc`."""

from servecore.errors import Error


class BadCheckpoint(Error, ValueError):
    """A checkpoint is missing, damaged or unlike the declared variables. Nothing was restored."""
