"""Servers and clients that a stall of the machine does not disturb.

Their `peer_timeout` is DEADLINE. A test that needs a short one must expect a stall to break even a
healthy connection, and so wraps whatever has to succeed in `retry_if_lost`.
"""

import pytest
from rpc_servers import add_handlers, serve
from waiting import DEADLINE, eventually

from servecore import rpc


@pytest.fixture(autouse=True)
def internal_timeouts(monkeypatch):
    """Lengthen the fixed waits that must not expire, and skip the wait for unknown handlers."""
    monkeypatch.setattr("servecore.rpc.client.client._FIRST_ATTEMPT_SECONDS", DEADLINE)
    monkeypatch.setattr("servecore.rpc.client.client._BARRIER_REPLY_SECONDS", DEADLINE)
    monkeypatch.setattr("servecore.rpc.server.handlers._STARTUP_SECONDS", 0)


@pytest.fixture
def retry_if_lost():
    """Call a function until it does not raise PeerLost, and return its result."""

    def retry_if_lost(function, *args):
        def attempt():
            try:
                return [function(*args)]
            except rpc.PeerLost:
                return None

        return eventually(attempt)[0]

    return retry_if_lost


@pytest.fixture
def spawn_server(children):
    """Start a server in another process, and return that process and the address."""

    def spawn_server(*args, **options):
        child = children.start(serve, *args, **options)
        return child, child.get()

    return spawn_server


@pytest.fixture
def start_server(stack):
    """Start a server in this process."""

    def start_server(*args, peer_timeout=DEADLINE, **options):
        server = rpc.Server(*args, peer_timeout=peer_timeout, **options)
        return stack.enter_context(add_handlers(server))

    return start_server


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def connect(stack, children):
    """Make a client. It is closed before the servers in other processes are killed."""

    def connect(address, transport="tcp", peer_timeout=DEADLINE, **options):
        client = rpc.Client(address, transport=transport, peer_timeout=peer_timeout, **options)
        return stack.enter_context(client)

    yield connect
    stack.close()


@pytest.fixture(params=["tcp", "ipc", "direct"])
def client(request, connect):
    """A client for each of the ways that a call can reach its server."""
    if request.param == "direct":
        return connect(request.getfixturevalue("server").address, "auto")
    _, address = request.getfixturevalue("spawn_server")()
    return connect(address, "tcp" if request.param == "tcp" else "auto")
