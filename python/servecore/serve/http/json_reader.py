"""Parses JSON of any size to the values that `json.loads` gives, in bounded steps and memory.

One call of a parser holds the GIL throughout, and its result can take 30 times the memory of the
text. So no call gets more than `PIECE_BYTES`. A longer value is checked piece by piece, and stands
as a `Large`, which keeps only where its pieces are and parses them again when they are wanted.
"""

import codecs
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from servecore.errors import InvalidRequest

PIECE_BYTES = 1 << 16
_MAX_LARGE_DEPTH = 100  # as Triton's limit on all JSON
_ENDS: dict[type, tuple[bytes, bytes]] = {list: (b"[", b"]"), dict: (b"{", b"}"), str: (b'"', b'"')}
_DEPTH_STEPS = bytes(1 if code in b"[{" else 255 if code in b"]}" else 0 for code in range(256))
_SPACE = re.compile(rb"[ \t\n\r]*")
_WORD = re.compile(rb"[-+.\w]*")
_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]")

_decode = msgspec.json.Decoder().decode


@dataclasses.dataclass(slots=True, eq=False)
class Large:
    """A valid list, object or string that is too long to parse at once."""

    kind: type
    text: memoryview  # the whole document
    # A slice of `text` with whole items, or else one item: [value] or {name: value}.
    parts: list[Any] = dataclasses.field(default_factory=list)
    length: int = 0  # items of a list, or characters of a string

    def pieces(self) -> Iterator[Any]:
        """Yield values of its kind that add up to it. A `Large` item is alone in its piece."""
        for part in self.parts:
            yield _parse_piece(self.kind, self.text, part) if type(part) is slice else part

    def encode(self) -> bytes:
        encoded = io.BytesIO()
        encoded.writelines(map(str.encode, self.pieces()))
        return encoded.getvalue()

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        if self.kind is str:
            return repr(next(self.pieces())[:80] + "...")
        return "a list" if self.kind is list else "an object"


def parse(text: bytes | bytearray | memoryview) -> Any:
    """Return the value, in which any list, object or string may be a `Large`."""
    try:
        if len(text) > PIECE_BYTES:
            return _Reader(_as_utf8(memoryview(text))).document()
        try:
            return _decode(text)
        except ValueError:  # msgspec lacks NaN, Infinity, lone surrogates and UTF-16
            return json.loads(bytes(text))
    except RecursionError:
        raise InvalidRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _parse_piece(kind: type, text: memoryview, span: slice) -> Any:
    piece = bytes(text[span]).join(_ENDS[kind])
    try:
        return _decode(piece)
    except ValueError:
        decoded = piece.decode("utf-8", "surrogatepass")
    try:
        return json.loads(decoded)
    except json.JSONDecodeError as error:
        before = decoded[1 : error.pos].encode("utf-8", "surrogatepass")
        raise ValueError(f"{error.msg}: byte {span.start + len(before)}") from None


def _as_utf8(text: memoryview) -> memoryview:
    if (encoding := json.detect_encoding(bytes(text[:4]))).startswith("utf-8"):
        return text[3:] if encoding == "utf-8-sig" else text
    pieces = (bytes(text[at : at + PIECE_BYTES]) for at in range(0, len(text), PIECE_BYTES))
    encoded = io.BytesIO()
    for piece in codecs.iterdecode(pieces, encoding, "surrogatepass"):
        encoded.write(piece.encode("utf-8", "surrogatepass"))
    return encoded.getbuffer()


class _Reader:
    """Recursive descent through the large values. The runs of items between them go to a parser."""

    def __init__(self, text: memoryview) -> None:
        self._text, self._at = text, 0
        self._scan()

    def document(self) -> Any:
        value = self._value(0)
        if self._peek():
            raise self._error("Extra data")
        return value

    def _value(self, depth: int) -> Any:
        if (first := self._peek()) == b'"':
            return self._string()
        if first in (b"[", b"{"):
            return self._container(list if first == b"[" else dict, depth + 1)
        start = self._at
        if self._skip(_WORD) == PIECE_BYTES:
            raise self._error("Number too long")
        if self._at == start:
            raise self._error("Expecting value")
        return _parse_piece(list, self._text, slice(start, self._at))[0]

    def _container(self, kind: type, depth: int) -> Large:
        if depth > _MAX_LARGE_DEPTH:
            raise RecursionError
        large, closer = Large(kind, self._text), _ENDS[kind][1]
        self._at += 1
        while large.parts or self._peek() != closer:
            if self._peek() in (b",", b"]", b"}", b""):
                raise self._error("Expecting value")
            if (end := self._end_of_run()) is not None:
                large.parts.append(span := slice(self._at, end))
                large.length += len(_parse_piece(kind, self._text, span))
                self._at = end
            else:
                item = [self._value(depth)] if kind is list else {self._name(): self._value(depth)}
                large.parts.append(item)
                large.length += 1
            if self._peek() == closer:
                break
            self._expect(b",")
        self._at += 1
        return large

    def _name(self) -> str | Large:
        if self._peek() != b'"':
            raise self._error("Expecting property name enclosed in double quotes")
        name = self._string()
        self._expect(b":")
        return name

    def _string(self) -> str | Large:
        large, is_last = Large(str, self._text), False
        self._at += 1
        while not is_last:
            window = self._window()
            if not (is_last := (size := window.find(b'"')) >= 0):
                if len(window) < PIECE_BYTES:
                    raise self._error("Unterminated string")
                size = _whole_characters(window)
            large.parts.append(span := slice(self._at, self._at + size))
            large.length += len(piece := _parse_piece(str, self._text, span))
            self._at += size + is_last
        # A short one may be a field's name, which must compare equal. Nothing else is kept parsed.
        return piece if large.length == len(piece) <= 64 else large

    def _end_of_run(self) -> int | None:
        """Return where the last whole item ends, of those that start here and lie in one scan."""
        if self._at - self._scanned_at > PIECE_BYTES // 2:
            self._scan()
        offset = self._at - self._scanned_at
        depths, level = self._depths[offset:], self._depths[offset - 1] if offset else 0
        if (size := (depths < level).tobytes().find(1)) < 0:
            size = ((depths == level) & self._commas[offset:]).tobytes().rfind(1)
        return self._at + size if size > 0 else None

    def _scan(self) -> None:
        """Find the commas, and the depth after each byte. Requires: we are outside any string."""
        window = self._window()
        codes = np.frombuffer(window, np.uint8)
        steps, commas = np.frombuffer(window.translate(_DEPTH_STEPS), np.int8), codes == ord(",")
        if b'"' in window:
            outside = ~np.logical_xor.accumulate(codes == ord('"'))
            steps, commas = steps * outside, commas & outside
        self._scanned_at, self._commas = self._at, commas
        self._depths = steps.cumsum(dtype=np.int32) if steps.any() else steps

    def _window(self) -> bytes:
        """Return the next piece, with its escaped backslashes and quotes blanked."""
        window = bytes(self._text[self._at : self._at + PIECE_BYTES])
        return window.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in window else window

    def _peek(self) -> bytes:
        while self._skip(_SPACE):
            pass
        return bytes(self._text[self._at : self._at + 1])

    def _expect(self, delimiter: bytes) -> None:
        if self._peek() != delimiter:
            raise self._error(f"Expecting {delimiter.decode()!r} delimiter")
        self._at += 1

    def _skip(self, pattern: re.Pattern[bytes]) -> int:
        match = pattern.match(self._text, start := self._at, start + PIECE_BYTES)
        self._at = match.end() if match else start
        return self._at - start

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{message}: byte {self._at}")


def _whole_characters(window: bytes) -> int:
    """Return where to cut a string, so as to split no escape, surrogate pair or UTF-8 sequence."""
    if (escape := window.rfind(b"\\", -12)) >= 0:
        return escape - 6 if _HIGH_SURROGATE.match(window, escape - 6) else escape
    if window[-1] < 0x80:
        return len(window)
    return next((len(window) - n for n in range(1, 5) if window[-n] >= 0xC0), len(window))
