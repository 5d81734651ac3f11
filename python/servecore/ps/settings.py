"""Checks that leave a frozen record's fields as plain numbers."""

import math
import numbers

from servecore.errors import InvalidRequest


def real(name: str, value: object, *, below: float = math.inf, zero: bool = True) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not 0 <= (result := float(value)) < below or not (result or zero):  # type: ignore[arg-type]
        lowest = "0 or more" if zero else "above 0"
        highest = "finite" if below == math.inf else f"below {below:g}"
        raise InvalidRequest(f"{name} must be a number, {lowest} and {highest}, not {value!r}")
    return result


def integer(name: str, value: object, lowest: int, highest: int = 2**63 - 1) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not lowest <= (result := int(value)) <= highest:  # type: ignore[call-overload]
        raise InvalidRequest(f"{name} must be an int from {lowest} to {highest:,}, not {value!r}")
    return int(result)


def settle(record: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(record, name, value)
