"""Parses sizes such as "512MB", "2GiB" and Kubernetes' "512Mi"."""

import numbers
import re
from fractions import Fraction

from servecore._core import MAX_SIZE, MIN_SIZE

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(?:(i)b?|b)|b)?\s*", re.ASCII | re.I)


def parse_size(size: object, option: str = "size") -> int:
    """Return a size in bytes. `option` is the name that an error message gives the value."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        count = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    else:
        count = 0
    if not MIN_SIZE <= count <= MAX_SIZE:
        raise ValueError(
            f"{option} must be from 16KiB to 256GiB, as an int of bytes or a string such as "
            f'"512MB", "2GiB", "512Mi" or "1.5 gb"; got {size!r}'
        )
    return count
