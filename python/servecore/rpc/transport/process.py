"""Tracks the clients and servers that are open in this process.

That lets a client call a server in the same process directly, closes them all when the interpreter
exits, and keeps a forked child from using its parent's sockets.
"""

import atexit
import os
import sys
from collections.abc import Callable
from typing import TypeAlias

from servecore.rpc.transport.wire import Packed, Received

# Sends the reply to one call. Takes the reply's kind and payload.
Respond: TypeAlias = Callable[[int, Packed], None]
# Passes a call to a server in this process. Takes the client's token, the call's payload, where to
# reply, and whether to run the handler on this thread. Returns False if the server declined it.
DirectCall: TypeAlias = Callable[[str, Received, Respond, bool], bool]

direct_servers: dict[str, DirectCall] = {}  # by the server's IPC address
# The function that closes each client or server. A client's is told whether the program failed.
clients: dict[object, Callable[[bool], None]] = {}
servers: dict[object, Callable[[], None]] = {}
generation = 0  # counts forks, since sockets and threads do not survive a fork
# After a fork, the parent's objects. Garbage-collecting them would disturb the parent's sockets.
_inherited: list[object] = []


def check_generation(created_in: int, what: str) -> None:
    if created_in != generation:
        raise RuntimeError(f"this {what} was made before a fork. Make a new one in this process.")


def _reset_after_fork() -> None:
    global generation
    generation += 1
    _inherited.append((clients.copy(), servers.copy()))
    for table in (direct_servers, clients, servers):
        table.clear()


@atexit.register
def _close_all() -> None:
    # An uncaught exception sets sys.last_value. In an interactive session, it is no failure.
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for close_client in list(clients.values()):
        close_client(has_failed)
    for close_server in list(servers.values()):
        close_server()


os.register_at_fork(after_in_child=_reset_after_fork)
