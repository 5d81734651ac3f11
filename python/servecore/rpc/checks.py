"""Checks of the numbers that callers pass."""

import numbers

MAX_SECONDS = 1_000_000


def seconds(name: str, value: object, *, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not 0 <= (result := float(value)) <= MAX_SECONDS or (result == 0 and not zero):
        lowest = "from 0" if zero else "above 0 and up"
        raise ValueError(f"{name} must be {lowest} to {MAX_SECONDS:,} seconds, not {value!r}")
    return result


def count(name: str, value: object, *, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value!r}")
    return int(value)
