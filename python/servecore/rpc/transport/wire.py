"""The frames of the protocol. Each is one part of a ZeroMQ message.

    greeting = MAGIC version:u16 json       read alike by every version
    header   = kind:u8 sequence:u64 received:u64 freed:u64 call:u64 size:u64

A payload is a tree in the cache's encoding. A small one follows its header in the same frame, and a
large one follows in bare chunks, about 1 MiB of them to a ZeroMQ message. `received` acknowledges
the peer's sequence numbers, and `freed` counts its one-way messages that have been read, which
gives it credit to send more.

After the chunks comes a seal of one byte, which ZeroMQ reads from the sender's memory as it did
them. A sender that gives up clears it before the tensors may change, so no torn payload is taken.
"""

import json
import re
import struct
import traceback
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from servecore import _core
from servecore.errors import InvalidRequest
from servecore.rpc.errors import Busy, PeerLost, RemoteError, Timeout

VERSION = 1
MAGIC = b"servecore-rpc"
HEADER = struct.Struct("<BQQQQQ")
INLINE_BYTES = 128 << 10
CHUNK_BYTES = 1 << 20
FRAME_BYTES = CHUNK_BYTES + 1024  # leaves room for CURVE's envelope
GREETING_BYTES = 8192
SEAL = b"\1"
ERROR_BYTES = 1 << 20  # whatever max_message is

ACK = 0  # the one kind that has no sequence number
CALL, BARRIER, LOOKUP = 1, 2, 3  # requests
RESULT, ERROR, FAULT = 4, 5, 6  # their answers: a value, a handler's exception, or one of ours
MESSAGE = 7
WITHDRAW = 8  # from a barrier
BYE = 9
SKIP = 10  # stands in for what its sender gave up on

Chunk: TypeAlias = NDArray[np.uint8]
Packed: TypeAlias = bytes | list[Chunk]
Received: TypeAlias = bytes | memoryview | Chunk

_FAULTS = {cls.__name__: cls for cls in (Busy, InvalidRequest, PeerLost, Timeout)}
_VERSION = struct.Struct("<H")


class Violation(Exception):
    """The peer broke the protocol."""


def greeting(**fields: object) -> bytes:
    return MAGIC + _VERSION.pack(VERSION) + json.dumps(fields).encode()


def read_greeting(frame: bytes | memoryview) -> dict[str, Any] | None:
    """Return None for a frame of another sort."""
    start = len(MAGIC) + _VERSION.size
    if frame[: len(MAGIC)] != MAGIC or not start < len(frame) <= GREETING_BYTES:
        return None
    try:
        fields = json.loads(bytes(frame[start:]))
    except (ValueError, RecursionError):
        return None
    (version,) = _VERSION.unpack_from(frame, len(MAGIC))
    return fields | {"version": version} if isinstance(fields, dict) else None


def pack(tree: object, *names: str) -> Packed:
    """Encode a tree. An error calls it by the one name, or its items by theirs."""
    try:
        packed = _core.encode_pieces(tree)
    except (TypeError, ValueError) as error:
        pattern = r"^cannot cache value\[(\d)\]" if len(names) > 1 else r"^cannot cache value()"
        text = re.sub(pattern, lambda at: f"cannot send {names[int(at[1] or 0)]}", str(error))
        text = text.replace(", or pass key= to memoize", "")
        raise (TypeError if isinstance(error, TypeError) else ValueError)(text) from None
    if isinstance(packed, bytes) and len(packed) > INLINE_BYTES:
        return [np.frombuffer(packed, np.uint8)]
    return packed


def size_of(packed: Packed) -> int:
    return len(packed) if isinstance(packed, bytes) else sum(map(len, packed))


def allocate(size: int) -> Chunk:
    """Return aligned room for a payload. Its pages cost nothing until they are written."""
    room = np.empty(size + 63, np.uint8)
    start = -room.__array_interface__["data"][0] % 64
    return room[start : start + size]


def hand_over(packed: Packed) -> Received:
    """Return what the wire would have delivered."""
    if isinstance(packed, bytes):
        return packed
    return np.concatenate(packed, out=allocate(size_of(packed)))


def unpack(payload: Received) -> Any:
    try:
        if isinstance(payload, np.ndarray):
            return _core.decode_in_place(payload)
        return _core.decode(payload)
    except Exception as error:
        raise InvalidRequest(f"cannot read what was sent: {error}") from error


def pack_error(error: BaseException) -> Packed:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    trace = "".join(traceback.format_tb(error.__traceback__, limit=-20)[1:])
    return pack((type(error).__name__[:256], message[:16384], trace[-8192:]), "error")


def pack_fault(error: Busy | InvalidRequest | PeerLost | Timeout) -> Packed:
    return pack((type(error).__name__, str(error)[:16384], ""), "error")


def unpack_error(kind: int, payload: Received) -> Exception:
    match unpack(payload):
        case (str(name), str(message), str()) if kind == FAULT and name in _FAULTS:
            return _FAULTS[name](message)
        case (str(name), str(message), str(trace)):
            error = RemoteError(name, message)
            if trace:
                error.add_note(f"On the server:\n{trace.rstrip()}")
            return error
    return InvalidRequest("cannot read the error that was sent")
