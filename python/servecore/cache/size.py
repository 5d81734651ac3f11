"""Parses and prints sizes such as "512MB", "2GiB" and Kubernetes' "512Mi"."""

import numbers
import re
from fractions import Fraction

from servecore._core import MAX_SIZE, MIN_SIZE

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(?:(i)b?|b)|b)?\s*", re.ASCII | re.I)


def parse_size(
    size: object, option: str = "size", *, least: int = MIN_SIZE, most: int = MAX_SIZE
) -> int:
    """Return a size in bytes. `option` is the name that an error message gives the value."""
    if isinstance(size, numbers.Integral) and not isinstance(size, bool):
        count = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    else:
        count = -1
    if not least <= count <= most:
        raise ValueError(
            f"{option} must be from {format_size(least)} to {format_size(most)}, as an int of "
            f'bytes or a string such as "512MB", "2GiB", "512Mi" or "1.5 gb"; got {size!r}'
        )
    return count


def format_size(count: int) -> str:
    """Return a size to four digits, in a form that `parse_size` reads."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
