"""The handlers that RPC tests call, and a server with them to run in a child process."""

import time
from collections import Counter
from concurrent.futures import Future

import numpy as np
from waiting import DEADLINE

from servecore import rpc


def add_handlers(server):
    runs, held = Counter(), []

    def count(name, payload=None):
        runs[name] += 1
        return payload

    def hold(result=None):
        """Answer only once `release` is called."""
        held.append((future := Future(), result))
        return future

    def release():
        while held:
            future, result = held.pop()
            future.set_result(result)

    def fail(message):
        raise KeyError(message)

    server.register("echo", lambda value: value)
    server.register("count", count)
    server.register("runs", lambda: dict(runs))
    server.register("hold", hold)
    server.register("held", lambda: len(held))
    server.register("release", release)
    server.register("fail", fail)
    server.register("sleep", time.sleep)
    server.register("zeros", lambda size: np.zeros(size, np.uint8))
    server.register("sample", lambda array, step: (array.shape, array[::step].copy()))
    server.register("recv", lambda: server.recv(timeout=DEADLINE).value)
    server.register("client_key", lambda request: request.client.key, request=True)
    return server


def serve(address="tcp://127.0.0.1:0", peer_timeout=DEADLINE, **options):
    with add_handlers(rpc.Server(address, peer_timeout=peer_timeout, **options)) as server:
        yield server.address
