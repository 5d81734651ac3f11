"""Takes the server's ports before any model is loaded."""

import contextlib
import socket
from collections.abc import Iterator


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a port in use is reported before any model is loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return listener


@contextlib.contextmanager
def reserve(host: str, port: int) -> Iterator[str]:
    """Yield the address of a port for gRPC, which must bind its own socket in each worker.

    Workers share the port by SO_REUSEPORT, and so would silently share it with another server.
    `bind` fails if one is listening there. One of ours that is still loading holds a lock: an
    abstract Unix socket, which like a port belongs to the network namespace and ends with us.
    """
    with bind(host, port) as placeholder, socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0servecore-grpc-{address_of(placeholder)}")
        except OSError as error:
            raise _cannot_listen(host, port, error) from None
        yield address_of(placeholder)


def _cannot_listen(host: str, port: int, error: OSError) -> OSError:
    return OSError(f"cannot listen on {host} port {port}: {error.strerror}")
