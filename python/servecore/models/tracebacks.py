"""Formats a model's exception for the log."""

import traceback


def indented_traceback(error: BaseException) -> str:
    """Return lines to append to a log message, in place of `exc_info`.

    The indent keeps a message that quotes a request from passing for a line of the log. And a
    handler that keeps its records does not keep the frames, which may hold a model's weights.
    """
    lines = "".join(traceback.format_exception(error)).splitlines()
    return "".join(f"\n    {line}" for line in lines)
