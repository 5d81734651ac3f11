"""A TCP proxy on loopback that can cut its connections, to simulate network failures."""

import contextlib
import math
import socket
import threading

HOST = "127.0.0.1"


def free_address():
    with socket.create_server((HOST, 0)) as probe:
        return f"tcp://{HOST}:{probe.getsockname()[1]}"


class Proxy(contextlib.ExitStack):
    """Forwards connections to `address`.

    `allowance(is_reply)` gives the number of bytes that a new connection may carry in that
    direction before it is cut. `cuts` counts those cuts, and `carried` has the first MiB forwarded.
    """

    def __init__(self, address, allowance=lambda is_reply: math.inf):
        super().__init__()
        self.allowance, self.cuts, self.carried = allowance, 0, bytearray()
        self._port = int(address.rpartition(":")[2])
        self._sockets, self._threads = [], []
        self._listener = self.enter_context(socket.create_server((HOST, 0)))
        self.address = f"tcp://{HOST}:{self._listener.getsockname()[1]}"
        self._spawn(self._accept)
        self.callback(self._stop)

    def cut(self):
        """Close every open connection. New connections still work."""
        _hang_up(*self._sockets)

    @contextlib.contextmanager
    def outage(self):
        """Cut the open connections, and every new one until the block ends."""
        before, self.allowance = self.allowance, lambda is_reply: 0
        self.cut()
        try:
            yield
        finally:
            self.allowance = before

    def _spawn(self, job, *args):
        thread = threading.Thread(target=job, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                try:
                    self._sockets.append(far := socket.create_connection((HOST, self._port)))
                except OSError:
                    _hang_up(near)
                    continue
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self._spawn(self._carry, near, far, self.allowance(False), socket.socket.sendall)
                self._spawn(self._carry, far, near, self.allowance(True), self._reply)

    def _reply(self, target, data):
        target.sendall(data)

    def _carry(self, source, target, left, send):
        with contextlib.suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 16))):
                self.carried += data[: (1 << 20) - len(self.carried)]
                send(target, data)
                left -= len(data)
        self.cuts += not left
        _hang_up(source, target)

    def _stop(self):
        _hang_up(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in self._sockets:
            end.close()


def _hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
