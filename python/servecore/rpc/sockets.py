"""What both ends do with a ZeroMQ socket.

Threads share a socket under a lock, and wait outside it on the socket's descriptor. That signals
edges only, and any use of the socket may swallow one. So whoever has used a socket must then read
it dry, or wake a thread that will.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from servecore.extras import require
from servecore.rpc import wire
from servecore.rpc.channel import Channel

if TYPE_CHECKING:
    import zmq as zmq
else:
    zmq = require("zmq", extra="rpc")

Socket: TypeAlias = "zmq.Socket[bytes]"

FRAMES_A_TURN = 64  # read before the lock is offered to others
NO_WAIT = int(zmq.DONTWAIT)
MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)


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


def is_readable(socket: Socket) -> bool:
    events: Any = socket.get(zmq.EVENTS)
    return bool(events & _POLLIN)


def read_frame(socket: Socket, channel: Channel | None) -> "zmq.Frame | None":
    """Read one message. Returns None if it was a chunk, which has gone into the channel."""
    frame, size = None, 0
    if channel and channel.room is not None:
        size = socket.recv_into(channel.room.data, flags=NO_WAIT)
        more = socket.get(zmq.RCVMORE)
    else:
        frame = socket.recv(NO_WAIT, copy=False)
        more = frame.more
    if more:
        while socket.recv(NO_WAIT, copy=False).more:
            pass
        raise wire.Violation("a message has several parts")
    if channel and frame is None:
        channel.filled(size)
    return frame
