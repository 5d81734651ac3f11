"""What can go wrong in a parameter server, besides the errors of RPC."""

from servecore.errors import Error


class BadCheckpoint(Error, ValueError):
    """A checkpoint is absent, damaged, or does not fit the variables. Nothing was restored."""
