"""Dates, times, durations and time zones. A zone is a child of its datetime or time."""

import functools
import zoneinfo
from datetime import date, datetime, time, timedelta, timezone
from operator import attrgetter
from typing import Any

from servecore.values.codec import Children, Codec, UnsupportedValue, expect

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_DURATION = ("days", "seconds", "microseconds")


def name_for(value: object) -> bytes | None:
    return _NAMES.get(type(value))


def _by_fields(cls: type, fields: tuple[str, ...]) -> Codec:
    classes = [object if field == "tzinfo" else int for field in fields]

    def rebuild(children: Children) -> Any:
        return cls(**dict(zip(fields, expect(children, *classes), strict=True)))

    return Codec(attrgetter(*fields), rebuild, fields)


@functools.cache
def _zone_keys() -> set[str]:
    return zoneinfo.available_timezones()


def _split_zone(zone: zoneinfo.ZoneInfo) -> Children:
    # Arithmetic depends on whether two datetimes have the same zone object, so a copy will not do.
    if zone.key not in _zone_keys() or zoneinfo.ZoneInfo(zone.key) is not zone:
        raise UnsupportedValue(
            "only a zone made by ZoneInfo(key), with a key in zoneinfo.available_timezones(), can "
            "be restored."
        )
    return (zone.key,)


def _rebuild_zone(children: Children) -> zoneinfo.ZoneInfo:
    (key,) = expect(children, str)
    if key not in _zone_keys():  # ZoneInfo would open a file, or import a package, of that name
        raise ValueError(f"unknown time zone {key!r:.100}")
    return zoneinfo.ZoneInfo(key)


CODECS = {
    b"datetime.date": _by_fields(date, _DATE),
    b"datetime.time": _by_fields(time, _TIME),
    b"datetime.datetime": _by_fields(datetime, _DATE + _TIME),
    b"datetime.timedelta": _by_fields(timedelta, _DURATION),
    # Its offset, and its name only if it was given one.
    b"datetime.timezone": Codec(
        lambda zone: zone.__getinitargs__(), lambda parts: timezone(*parts)
    ),
    b"zoneinfo.ZoneInfo": Codec(_split_zone, _rebuild_zone),
}
_NAMES: dict[type, bytes] = {
    cls: f"{cls.__module__}.{cls.__name__}".encode()
    for cls in (date, time, datetime, timedelta, timezone, zoneinfo.ZoneInfo)
}
