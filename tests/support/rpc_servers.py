"""An RPC server to run in a child process."""

import time
from collections import Counter

import numpy as np

from servecore import rpc


def add_handlers(server):
    runs = Counter()

    def count(name, payload=None, seconds=0):
        runs[name] += 1
        time.sleep(seconds)
        return payload

    def fail(message):
        raise KeyError(message)

    server.register("echo", lambda value: value)
    server.register("count", count)
    server.register("runs", lambda: dict(runs))
    server.register("fail", fail)
    server.register("sleep", time.sleep)
    server.register("zeros", lambda size: np.zeros(size, np.uint8))
    server.register("sample", lambda array, step: (array.shape, array[::step].copy()))
    server.register("recv", lambda: server.recv(timeout=30).value)
    server.register("client", lambda request: request.client.key, request=True)
    return server


def serve(address="tcp://127.0.0.1:0", **options):
    with add_handlers(rpc.Server(address, **options)) as server:
        yield server.address
