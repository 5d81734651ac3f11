"""The servers and clients that are open in this process."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import TypeAlias

from servecore.rpc.transport.wire import Packed, Received

Respond: TypeAlias = Callable[[int, Packed], None]
# Takes a client's token, a call and whether to run it on this thread. Returns whether it took it.
Direct: TypeAlias = Callable[[str, Received, Respond, bool], bool]

direct: dict[str, Direct] = {}  # by the server's IPC address
clients: dict[object, Callable[[bool], None]] = {}  # each closes one, and is told of a failure
servers: dict[object, Callable[[], None]] = {}
generation = 0  # counts forks, since sockets and threads do not survive one


def check_generation(made_in: int, what: str) -> None:
    if made_in != generation:
        raise RuntimeError(f"this {what} was made before a fork. Make a new one in this process.")


def _forget() -> None:
    global generation
    generation += 1
    _inherited.append((clients.copy(), servers.copy()))
    for table in (direct, clients, servers):
        table.clear()


@atexit.register
def _close_all() -> None:
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for close_client in list(clients.values()):
        close_client(has_failed)
    for close_server in list(servers.values()):
        close_server()


_inherited: list[object] = []  # kept, so that collecting them does not disturb the parent's sockets
os.register_at_fork(after_in_child=_forget)
