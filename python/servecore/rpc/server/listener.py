"""Binds a server's socket and checks clients' keys.

An address that other hosts can reach needs keys, or `insecure=True`.
"""

import os

from servecore.rpc import addresses
from servecore.rpc.transport import sockets
from servecore.rpc.transport.keys import (
    Keys,
    PublicKeys,
    StrPath,
    answer_zap_request,
    as_keys,
    public_keys,
)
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
        endpoint, is_local_only = addresses.to_bind(address)
        if (keys is None) != (allowed is None):
            raise ValueError("give both keys= and allowed=, the public keys of the clients")
        if not is_local_only and keys is None and insecure is not True:
            raise ValueError(
                f"other hosts can reach {address}. Give keys= and allowed= (see servecore keygen), "
                "or pass insecure=True."
            )
        own_keys = None if keys is None else as_keys(keys)
        self._allowed = frozenset(public_keys(allowed or ()))
        # A second endpoint, to which clients on this host are redirected.
        self.ipc_address = f"ipc://@servecore-{os.urandom(16).hex()}"
        self.context = zmq.Context()
        self.socket = sockets.open_socket(self.context, zmq.ROUTER, peer_timeout)
        self.socket.router_mandatory = True
        self.socket.ipv6 = "[" in endpoint
        self.zap_socket: Socket | None = None
        if own_keys:
            self.zap_socket = self.context.socket(zmq.REP)
            self.zap_socket.bind("inproc://zeromq.zap.01")
            self.socket.curve_server = True
            self.socket.curve_secretkey = own_keys.secret.encode()
        try:
            self.socket.bind(endpoint)
            self.address = self.socket.get_string(zmq.LAST_ENDPOINT)
            self.socket.bind(self.ipc_address)
        except zmq.ZMQError as error:
            self.context.destroy(linger=0)
            raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None

    def authenticate(self, seconds: float) -> None:
        """Wait up to `seconds` for a client's key, and allow or deny it. Requires: keys."""
        assert self.zap_socket
        if self.zap_socket.poll(round(seconds * 1000)):
            answer_zap_request(self.zap_socket, self._allowed)

    def close(self) -> None:
        """Requires: `socket` is closed, and no thread is in `authenticate`."""
        if self.zap_socket:
            self.zap_socket.close(linger=0)
        self.context.term()
