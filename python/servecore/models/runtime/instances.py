"""The instances of one version. Each runs one request at a time."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from servecore.models import forks
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.backends.device_tensors import host_copies, wait_for
from servecore.models.backends.streams import Streams

Result = TypeVar("Result")


class _Waits(threading.local):
    total_ns = 0


waits = _Waits()  # how long this thread has waited for instances, of any model


class Instance:
    """Runs on its caller's thread, unless it is pinned to cores: then it has its own thread."""

    def __init__(
        self, backend: type[Backend], spec: InstanceSpec, cores: frozenset[int] | None
    ) -> None:
        self._thread = ThreadPoolExecutor(1, "servecore-instance") if cores else None
        self._pid = os.getpid()
        try:
            if cores:  # threads that the backend starts inherit the affinity
                self._run(os.sched_setaffinity, 0, cores)
            self.backend = self._run(backend, spec)
        except BaseException:
            self._stop_thread()
            raise

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        if self._thread and os.getpid() != self._pid:
            raise forks.lost("the thread that runs this model under its host policy")
        if not self.backend.takes_device_tensors:
            inputs = host_copies(inputs)
        if self._thread:
            return self._run(
                Streams().run, self._infer_and_synchronise, inputs, outputs, parameters
            )
        return self._infer_and_synchronise(inputs, outputs, parameters)

    def close(self) -> None:
        try:
            self._run(self.backend.close)
        finally:
            self._stop_thread()

    def _infer_and_synchronise(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        """Wait for the kernels to finish, since the next request may use another CUDA stream."""
        returned = self.backend.infer(inputs, outputs, parameters)
        if isinstance(returned, Mapping):  # otherwise `Signature.check_outputs` raises
            wait_for(returned.values())
        return returned

    def _run(self, function: Callable[..., Result], *args: Any) -> Result:
        return self._thread.submit(function, *args).result() if self._thread else function(*args)

    def _stop_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()


class InstancePool:
    """Gives each request an idle instance, first come, first served."""

    def __init__(self, instances: list[Instance]) -> None:
        self.all = instances
        self._lock = threading.Lock()
        self._idle = list(instances)
        self._waiting: collections.deque[tuple[threading.Lock, list[Instance]]] = (
            collections.deque()
        )
        self._all_lost = False
        forks.repair_in_child(self, InstancePool._after_fork)

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        instance = self._acquire()
        try:
            return instance.infer(inputs, outputs, parameters)
        finally:
            self._release(instance)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # close them all, even if one raises
            for instance in self.all:
                closing.callback(instance.close)

    def _after_fork(self) -> None:
        """Instances that the parent's other threads were using will never be released here."""
        self._lock = threading.Lock()
        self._waiting.clear()
        self._all_lost = not self._idle

    def _acquire(self) -> Instance:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._all_lost:
                raise forks.lost("the requests that hold all of this model's instances")
            ready, received = waiter = threading.Lock(), list[Instance]()
            ready.acquire()
            self._waiting.append(waiter)
        try:
            started_at = time.perf_counter_ns()
            ready.acquire()
            waits.total_ns += time.perf_counter_ns() - started_at
        except BaseException:  # interrupted: leave the queue, or return an instance just received
            with self._lock:
                if not received:
                    self._waiting.remove(waiter)
            if received:
                self._release(received[0])
            raise
        return received[0]

    def _release(self, instance: Instance) -> None:
        # Give the instance straight to the first waiter. If it were marked idle, a newer request
        # could take it before that waiter woke.
        with self._lock:
            if not self._waiting:
                self._idle.append(instance)
                return
            ready, received = self._waiting.popleft()
            received.append(instance)
            ready.release()
