"""Calls, messages and barriers that carry trees of tensors between processes, on ZeroMQ."""

from servecore.rpc.client.client import Client
from servecore.rpc.context import Context
from servecore.rpc.errors import Busy, PeerLost, Refused, RemoteError, Timeout
from servecore.rpc.members import Member, Presence
from servecore.rpc.server.handlers import Request
from servecore.rpc.server.server import Server
from servecore.rpc.transport.inbox import Message
from servecore.rpc.transport.keys import Keys

__all__ = [
    "Busy",
    "Client",
    "Context",
    "Keys",
    "Member",
    "Message",
    "PeerLost",
    "Presence",
    "Refused",
    "RemoteError",
    "Request",
    "Server",
    "Timeout",
]
