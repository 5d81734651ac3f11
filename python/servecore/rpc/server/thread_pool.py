"""The server's threads. The one that reads a call runs it, so no call waits for a hand-over.

Idle threads wait on one edge-triggered epoll, which wakes one of them. There is always a thread
more than there are running jobs, so the socket is read however slow the handlers are. What is put
off to `later` has threads of its own, since handlers may be waiting for it.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

from servecore.rpc.transport.channel import Later


class Workers:
    def __init__(
        self, lock: threading.Lock, fd: int, drain: Callable[[], bool], later: Later, limit: int
    ) -> None:
        self.jobs: deque[Callable[[], object]] = deque()  # whoever adds one outside `drain` wakes
        self._lock, self._drain, self._later, self._limit = lock, drain, later, limit
        self._threads: list[threading.Thread] = []
        self._busy: set[threading.Thread] = set()
        self._in_jobs: set[threading.Thread] = set()  # the busy ones that count against the limit
        self._most_busy = 2 * limit + 16
        self._stopped = False
        self._bell = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "rb", 0)  # noqa: SIM115
        self._epoll = select.epoll()
        for source in (fd, self._bell.fileno()):
            self._epoll.register(source, select.EPOLLIN | select.EPOLLET)

    def wake(self) -> None:
        """Requires: the lock."""
        if not self._stopped:
            os.eventfd_write(self._bell.fileno(), 1)

    def add_thread(self) -> None:
        """Requires: the lock."""
        thread = threading.Thread(target=self._work, name="servecore-rpc-server", daemon=True)
        thread.start()
        self._threads.append(thread)

    def stop(self) -> None:
        """Requires: the lock. A running job is left to finish."""
        self._stopped = True
        self.jobs.clear()
        self._epoll.modify(self._bell.fileno(), select.EPOLLIN)  # a level wakes every thread
        os.eventfd_write(self._bell.fileno(), 1)

    def join(self) -> None:
        deadline = time.monotonic() + 1
        for thread in self._threads:
            if thread not in self._busy and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        self._epoll.close()
        self._bell.close()

    def _work(self) -> None:
        me, jobs, busy = threading.current_thread(), self.jobs, self._busy
        while True:
            job = None
            with self._lock:
                busy.discard(me)
                self._in_jobs.discard(me)
                if self._stopped:
                    return
                more = self._drain()
                if len(busy) < self._most_busy:
                    if self._later:
                        job = self._later.popleft()
                    elif jobs and len(self._in_jobs) < self._limit:
                        job = jobs.popleft()
                        self._in_jobs.add(me)
                if job:
                    busy.add(me)
                    if len(busy) == len(self._threads):
                        self._add_spare()
                    elif jobs or more or self._later:
                        self.wake()
            if job:
                job()
            elif not more:
                self._wait()

    def _add_spare(self) -> None:
        try:
            self.add_thread()
        except RuntimeError:  # the system has no more threads, or the interpreter is exiting
            self._most_busy = max(1, len(self._threads) - 1)

    def _wait(self) -> None:
        try:
            self._epoll.poll()
        except (ValueError, OSError):
            if not self._stopped:
                raise
