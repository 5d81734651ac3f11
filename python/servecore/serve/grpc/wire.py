"""Takes protobuf messages apart at their fields, and joins them.

Protobuf holds the GIL for a whole message, and copies each tensor twice in each direction. But a
message is a sequence of fields, and two messages joined are one, so parts can be handled alone.
"""

from collections.abc import Container, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from servecore.errors import InvalidRequest

Data = bytes | memoryview

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MAX_VARINT_BYTES = 10
_PART_BYTES = 1 << 13  # a multiple of a float's size
_MAX_FIELDS = 1 << 14
_MALFORMED = "the message is not valid protobuf"


def decode(kind: Any, message: Data) -> Any:
    try:
        return kind.FromString(bytes(message))
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def split(
    message: Data, number: int, max_fields: int = _MAX_FIELDS
) -> tuple[Data, list[memoryview]]:
    """Return the message without the field `number`, and views of that field's values."""
    view, wanted = memoryview(message), number << 3 | _LENGTH_DELIMITED
    others, values = list[memoryview](), list[memoryview]()
    for count, (tag, start, value_start, end) in enumerate(_read_fields(view)):
        if count == max_fields:
            raise InvalidRequest(f"a message may have {max_fields} fields")
        if tag == wanted:
            values.append(view[value_start:end])
        else:
            others.append(view[start:end])
    return b"".join(others) if values else message, values


def parts(message: memoryview, varints: Container[int], floats: Container[int]) -> Iterator[Data]:
    """Yield short messages that together equal this one.

    `varints` and `floats` are the numbers of its packed fields. No other field is cut.
    """
    done = 0
    for tag, start, value_start, end in _read_fields(message):
        if end - start > _PART_BYTES and (tag >> 3 in varints or tag >> 3 in floats):
            yield message[done:start]
            for run in _runs(message[value_start:end], tag >> 3 in varints):
                yield b"".join(field(tag >> 3, run))
            done = end
        elif end - done > _PART_BYTES:
            yield message[done:end]
            done = end
    yield message[done:]


def field(number: int, *pieces: Data) -> list[Data]:
    """Return the pieces of a field whose value is `pieces` joined. Requires: number < 16."""
    size, header = sum(map(len, pieces)), [number << 3 | _LENGTH_DELIMITED]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*header, size]), *pieces]


def _read_fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, and where it starts, where its value starts, and where it ends."""
    start = 0
    while start < len(message):
        tag, value_start = _read_varint(message, start)
        if tag & 7 == _LENGTH_DELIMITED:
            size, value_start = _read_varint(message, value_start)
        elif tag & 7 == _VARINT:
            size = _read_varint(message, value_start)[1] - value_start
        elif (size := _FIXED_BYTES.get(tag & 7, 0)) == 0:
            raise InvalidRequest(_MALFORMED)
        if (end := value_start + size) > len(message):
            raise InvalidRequest(_MALFORMED)
        yield tag, start, value_start, end
        start = end


def _runs(packed: memoryview, has_varints: bool) -> Iterator[memoryview]:
    """Cut a packed field's value between its elements."""
    while len(packed) > _PART_BYTES:
        end = _read_varint(packed, _PART_BYTES - 1)[1] if has_varints else _PART_BYTES
        yield packed[:end]
        packed = packed[end:]
    yield packed


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    """Return its value, and where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidRequest(_MALFORMED)
