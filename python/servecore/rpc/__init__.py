"""Calls, messages and barriers that carry trees of tensors between processes, on ZeroMQ."""

from servecore.rpc.client import Client
from servecore.rpc.context import Context
from servecore.rpc.errors import Busy, PeerLost, Refused, RemoteError, Timeout
from servecore.rpc.groups import Member, Presence
from servecore.rpc.handlers import Request
from servecore.rpc.inbox import Message
from servecore.rpc.keys import Keys
from servecore.rpc.server import Server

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
