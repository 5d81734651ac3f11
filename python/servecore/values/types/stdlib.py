"""Decimals, fractions, UUIDs and paths."""

from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from uuid import UUID, SafeUUID

from servecore.values.codec import Children, Codec, UnsupportedValue, expect
from servecore.values.types.builtins import bounded_ints

_NAMES: dict[type, bytes] = {
    Decimal: b"decimal.Decimal",
    Fraction: b"fractions.Fraction",
    UUID: b"uuid.UUID",
    PosixPath: b"pathlib.PosixPath",
    PurePosixPath: b"pathlib.PurePosixPath",
    PureWindowsPath: b"pathlib.PureWindowsPath",
}


def name_for(value: object) -> bytes | None:
    return _NAMES.get(type(value))


def _split_uuid(value: UUID) -> Children:
    if type(value.is_safe) is not SafeUUID:
        raise UnsupportedValue("its is_safe is not a uuid.SafeUUID.")
    return value.bytes, value.is_safe.value


def _rebuild_uuid(children: Children) -> UUID:
    data, is_safe = expect(children, bytes, object)
    return UUID(bytes=data, is_safe=SafeUUID(is_safe))


def _split_path(path: PurePath) -> Children:
    if type(path) is PureWindowsPath and PureWindowsPath(str(path)).parts != path.parts:
        raise UnsupportedValue(f"the text {str(path)!r} would be read as another path.")
    return (str(path),)


def _path_codec(cls: type[PurePath]) -> Codec:
    return Codec(_split_path, lambda parts: cls(*expect(parts, str)))


CODECS = {
    # The text has the sign, the digits, the exponent and a NaN's payload. Only its case depends on
    # the decimal context.
    b"decimal.Decimal": Codec(
        lambda number: (str(number).upper(),), lambda parts: Decimal(*expect(parts, str))
    ),
    b"fractions.Fraction": Codec(
        lambda number: bounded_ints(number.numerator, number.denominator),
        lambda parts: Fraction(*bounded_ints(*parts)),
    ),
    b"uuid.UUID": Codec(_split_uuid, _rebuild_uuid),
    b"pathlib.PosixPath": _path_codec(PosixPath),
    b"pathlib.PurePosixPath": _path_codec(PurePosixPath),
    b"pathlib.PureWindowsPath": _path_codec(PureWindowsPath),
}
