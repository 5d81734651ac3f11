"""What both ends do with a ZeroMQ socket.

Threads share a socket under a lock, and wait outside it on the socket's descriptor. That signals
edges only, and any use of the socket may swallow one. So whoever has used a socket must then read
it dry, or wake a thread that will.
"""

import contextlib
from socket import AF_UNIX, SO_DOMAIN, SO_SNDBUF, SOCK_STREAM, SOL_SOCKET, fromfd
from typing import TYPE_CHECKING, Any, TypeAlias

from servecore.extras import require
from servecore.rpc.transport import wire
from servecore.rpc.transport.channel import Channel

if TYPE_CHECKING:
    import zmq as zmq
else:
    zmq = require("zmq", extra="rpc")

Socket: TypeAlias = "zmq.Socket[bytes]"

FRAMES_A_TURN = 64  # read before the lock is offered to others
NO_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN, _EVENTS, _RCVMORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.RCVMORE)
_IPC_BUFFER_BYTES = 2 << 20
_send = require("zmq.backend", extra="rpc").Socket.send  # without the Python wrapper around it


def open_socket(context: "zmq.Context[Socket]", kind: int, peer_timeout: float) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    # Credits bound the queues. At a limit, ZeroMQ would stop reading heartbeats too.
    socket.sndhwm = socket.rcvhwm = 0
    socket.maxmsgsize = wire.FRAME_BYTES
    socket.heartbeat_ivl = max(1, round(peer_timeout * 200))
    socket.heartbeat_timeout = max(1, round(peer_timeout * 700))
    socket.handshake_ivl = max(1000, round(peer_timeout * 1000))
    socket.backlog = 1024
    return socket


def widen_ipc(frame: "zmq.Frame") -> None:
    """Enlarge the buffer of the connection that a frame came by. ZeroMQ can do so only for TCP."""
    with contextlib.suppress(OSError, zmq.ZMQError):  # It may have closed since.
        descriptor: Any = frame.get(zmq.SRCFD)
        with fromfd(descriptor, AF_UNIX, SOCK_STREAM) as connection:
            if connection.getsockopt(SOL_SOCKET, SO_DOMAIN) == AF_UNIX:
                connection.setsockopt(SOL_SOCKET, SO_SNDBUF, _IPC_BUFFER_BYTES)


def is_readable(socket: Socket) -> bool:
    events: Any = socket.get(_EVENTS)
    return bool(events & _POLLIN)


def send_message(socket: Socket, parts: list[Any]) -> None:
    """Bytes and small arrays are copied. The rest are read from where they lie, when they go."""
    left = len(parts)
    for part in parts:
        left -= 1
        if type(part) is bytearray:
            part = zmq.Frame(part, copy=False)
        _send(socket, part, _MORE if left else NO_WAIT, type(part) is bytes)


def read_greeting(socket: Socket) -> "zmq.Frame":
    """Read a message from a peer that has no channel yet. Only its first part counts."""
    frame = socket.recv(NO_WAIT, copy=False)
    _skip_rest(socket)
    return frame


def read_message(socket: Socket, channel: Channel) -> bytes | None:
    """Return a frame that stands alone. Those of a large payload go into the channel."""
    try:
        if channel.room is None:
            frame = socket.recv(NO_WAIT)  # Freeing a Frame can swallow a KeyboardInterrupt.
            if not socket.get(_RCVMORE):
                return frame
            channel.take(frame)
        while channel.room is not None:
            channel.filled(socket.recv_into(channel.room.data, flags=NO_WAIT))
            if not socket.get(_RCVMORE):
                return None
        raise wire.Violation("a message has too many parts")
    except wire.Violation:
        _skip_rest(socket)
        raise


def _skip_rest(socket: Socket) -> None:
    while socket.get(_RCVMORE):
        socket.recv(NO_WAIT)
