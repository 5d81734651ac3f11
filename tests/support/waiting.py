"""Waiting for a condition, with a deadline."""

import time

DEADLINE = 60  # Only a hang reaches this many seconds.


def eventually(condition, seconds=DEADLINE):
    """Return what `condition` does, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result
