import pytest
from rpc_servers import add_handlers, serve

from servecore import rpc


@pytest.fixture
def start_server(children):
    """Start a server in another process, and return that process and the address."""

    def start_server(*args, **options):
        child = children.start(serve, *args, **options)
        return child, child.get()

    return start_server


@pytest.fixture
def server(stack):
    return stack.enter_context(add_handlers(rpc.Server()))


@pytest.fixture
def connect(stack, children):
    """Clients close before the servers in other processes are killed."""

    def connect(address, transport="tcp", **options):
        return stack.enter_context(rpc.Client(address, transport=transport, **options))

    yield connect
    stack.close()


@pytest.fixture(params=["tcp", "ipc", "direct"])
def client(request, connect):
    """A client of a server, by each of the ways that a call can travel."""
    if request.param == "direct":
        return connect(request.getfixturevalue("server").address, "auto")
    _, address = request.getfixturevalue("start_server")()
    return connect(address, "tcp" if request.param == "tcp" else "auto")
