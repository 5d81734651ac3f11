"""The tests' deadlines, and waiting for a condition."""

import time

# In seconds. Only a hang should reach either, even on a busy machine.
DEADLINE = 60
LONG_DEADLINE = 240  # for a whole example, a page of the manual, or a framework's start-up


def eventually(condition, seconds=DEADLINE):
    """Return what `condition` does, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result
