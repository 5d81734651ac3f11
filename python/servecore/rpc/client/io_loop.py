"""Moves a client's sockets along, on the thread that waits for an answer if there is one.

Each socket is in two epolls, exclusively. The kernel wakes the first if a caller waits there, and
otherwise the second, where the background thread waits. So a blocking call changes no threads.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from servecore.rpc.transport.channel import Later, run_later
from servecore.rpc.transport.futures import Outcome
from servecore.rpc.transport.sockets import Socket, zmq

_Result = TypeVar("_Result")

TICK = 0.05
_EDGES = select.EPOLLIN | select.EPOLLET


class _Seat:
    """Where one thread sleeps."""

    def __init__(self) -> None:
        self.epoll = select.epoll()
        self._bell = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "rb", 0)  # noqa: SIM115
        self.epoll.register(self._bell, _EDGES)

    def ring(self) -> None:
        os.eventfd_write(self._bell.fileno(), 1)

    def close(self) -> None:
        self.epoll.close()
        self._bell.close()


class Driver:
    def __init__(self, tick: Callable[[float], None], reset: Callable[[], None]) -> None:
        self.lock = threading.Lock()
        self.later: Later = deque()
        self.context = zmq.Context()
        self.is_stopped = False
        self._tick, self._reset = tick, reset
        self._readers: dict[int, Callable[[], bool]] = {}
        self._front, self._back = _Seat(), _Seat()
        self._front_lock = threading.Lock()
        self._awaited: Outcome | None = None  # by the thread in front
        self._thread = threading.Thread(target=self._run, name="servecore-rpc-client", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def listen(self, socket: Socket, reader: Callable[[], bool]) -> None:
        """Requires: the lock, as do `ignore` and `revisit`."""
        self._readers[socket.fileno()] = reader
        for seat in (self._front, self._back):
            seat.epoll.register(socket.fileno(), _EDGES | select.EPOLLEXCLUSIVE)

    def ignore(self, socket: Socket) -> None:
        if self._readers.pop(socket.fileno(), None):
            for seat in (self._front, self._back):
                seat.epoll.unregister(socket.fileno())

    def revisit(self) -> None:
        """Have the background thread read every socket."""
        self._back.ring()

    def use(self, action: Callable[[], _Result], reader: Callable[[], bool] | None = None) -> Any:
        """Act under the lock, and then read the socket that was used, or else all of them."""
        try:
            with self.lock:
                if self.is_stopped:
                    return None
                try:
                    result = action()
                    if reader is None:
                        self._read(list(self._readers))
                    elif reader():
                        self.revisit()
                except (KeyboardInterrupt, SystemExit):
                    self._reset()  # a frame may be half sent or half read
                    raise
            return result
        finally:
            if self.later:
                self.finish()

    def finish(self) -> None:
        """Complete the futures whose outcome is known. Requires: not the lock."""
        run_later(self.later)
        if (awaited := self._awaited) and awaited.is_done:
            with self.lock:
                if not self.is_stopped:
                    self._front.ring()

    def wait(self, future: Outcome, deadline: float) -> None:
        """Return when the future is done, or at the deadline."""
        while not future.is_done and (left := deadline - time.monotonic()) > 0:
            if self.is_stopped or not self._front_lock.acquire(blocking=False):
                future.pause(min(left, TICK))
                continue
            try:
                self._awaited = future
                is_over = future.is_done or self.is_stopped
                ready = [] if is_over else self._front.epoll.poll(min(left, TICK), 16)
            finally:
                self._awaited = None
                self._front_lock.release()
            if ready:
                self.use(partial(self._read, [fd for fd, _ in ready]), _nothing)
            elif threading.current_thread() is self._thread:  # in a callback, so nobody else ticks
                self.use(lambda: self._tick(time.monotonic()))

    def stop(self, hang_up: Callable[[], None]) -> None:
        with self.lock:
            hang_up()
            self.is_stopped = True
            self._front.ring()
            self._back.ring()
        run_later(self.later)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(1)
        with self._front_lock:
            self._front.close()
        self._back.close()
        self.context.term()

    def _read(self, descriptors: Iterable[int]) -> None:
        for descriptor in descriptors:
            if (reader := self._readers.get(descriptor)) and reader():
                self.revisit()

    def _run(self) -> None:
        due = 0.0
        while not self.is_stopped:
            ready = [fd for fd, _ in self._back.epoll.poll(TICK)]
            if (now := time.monotonic()) >= due:
                due = now + TICK
                self.use(partial(self._tick, now))
            elif ready and self._readers.keys() >= set(ready):
                self.use(partial(self._read, ready), _nothing)
            else:
                self.use(_nothing)


def _nothing() -> bool:
    return False
