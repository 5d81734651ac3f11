"""Binds a server's socket, and refuses to expose one that nothing guards."""

import os

from servecore.rpc import addresses
from servecore.rpc.transport import sockets
from servecore.rpc.transport.keys import Keys, PublicKeys, StrPath, as_keys, judge, public_keys
from servecore.rpc.transport.sockets import Socket, zmq


class Listener:
    def __init__(
        self,
        address: str,
        *,
        keys: Keys | StrPath | None,
        allowed: PublicKeys | None,
        insecure: bool,
        peer_timeout: float,
    ) -> None:
        endpoint, is_private = addresses.to_bind(address)
        if (keys is None) != (allowed is None):
            raise ValueError("give both keys= and allowed=, the public keys of the clients")
        if not is_private and keys is None and insecure is not True:
            raise ValueError(
                f"other hosts can reach {address}. Give keys= and allowed= (see servecore keygen), "
                "or pass insecure=True."
            )
        own_keys = None if keys is None else as_keys(keys)
        self._allowed = frozenset(public_keys(allowed or ()))
        self.shortcut = f"ipc://@servecore-{os.urandom(16).hex()}"
        self.context = zmq.Context()
        self.socket = sockets.open_socket(self.context, zmq.ROUTER, peer_timeout)
        self.socket.router_mandatory = True
        self.socket.ipv6 = "[" in endpoint
        self.judge_socket: Socket | None = None
        if own_keys:
            self.judge_socket = self.context.socket(zmq.REP)
            self.judge_socket.bind("inproc://zeromq.zap.01")
            self.socket.curve_server = True
            self.socket.curve_secretkey = own_keys.secret.encode()
        try:
            self.socket.bind(endpoint)
            self.address = self.socket.get_string(zmq.LAST_ENDPOINT)
            self.socket.bind(self.shortcut)
        except zmq.ZMQError as error:
            self.context.destroy(linger=0)
            raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None

    def admit(self, seconds: float) -> None:
        """Wait for a client that shows its key, and judge it. Requires: keys."""
        assert self.judge_socket
        if self.judge_socket.poll(round(seconds * 1000)):
            judge(self.judge_socket, self._allowed)

    def close(self) -> None:
        """Requires: `socket` is closed, and nobody is in `admit`."""
        if self.judge_socket:
            self.judge_socket.close(linger=0)
        self.context.term()
