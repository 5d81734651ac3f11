"""The instances of one version. Each runs one request at a time."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from servecore.models import forks
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.backends.device_tensors import host_copies, wait_for
from servecore.models.backends.streams import Streams

Result = TypeVar("Result")


class Instance:
    """Runs on its caller's thread, or on one of its own if it is bound to some cores."""

    def __init__(
        self, backend: type[Backend], spec: InstanceSpec, cores: frozenset[int] | None
    ) -> None:
        self._thread = ThreadPoolExecutor(1, "servecore-instance") if cores else None
        self._pid = os.getpid()
        try:
            if cores:  # threads that the backend starts inherit this
                self._run(os.sched_setaffinity, 0, cores)
            self.backend = self._run(backend, spec)
        except BaseException:
            self._end_thread()
            raise

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        if self._thread and os.getpid() != self._pid:
            raise forks.lost("the thread that runs this model under its host policy")
        if not self.backend.takes_device_tensors:
            inputs = host_copies(inputs)
        if self._thread:
            return self._run(Streams().run, self._infer_to_the_end, inputs, outputs, parameters)
        return self._infer_to_the_end(inputs, outputs, parameters)

    def close(self) -> None:
        try:
            self._run(self.backend.close)
        finally:
            self._end_thread()

    def _infer_to_the_end(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        """The next request may be on another stream, and must not overlap this one's kernels."""
        made = self.backend.infer(inputs, outputs, parameters)
        if isinstance(made, Mapping):  # the signature reports anything else
            wait_for(made.values())
        return made

    def _run(self, function: Callable[..., Result], *args: Any) -> Result:
        return self._thread.submit(function, *args).result() if self._thread else function(*args)

    def _end_thread(self) -> None:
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
        instance = self._take()
        try:
            return instance.infer(inputs, outputs, parameters)
        finally:
            self._give(instance)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # one failure does not skip the others
            for instance in self.all:
                closing.callback(instance.close)

    def _after_fork(self) -> None:
        """The requests of the parent's other threads will never give their instances back."""
        self._lock = threading.Lock()
        self._waiting.clear()
        self._all_lost = not self._idle

    def _take(self) -> Instance:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._all_lost:
                raise forks.lost("the requests that hold all of this model's instances")
            turn, handed = waiter = threading.Lock(), list[Instance]()
            turn.acquire()
            self._waiting.append(waiter)
        try:
            turn.acquire()
        except BaseException:  # interrupted: give up our place, or the instance if it has come
            with self._lock:
                if not handed:
                    self._waiting.remove(waiter)
            if handed:
                self._give(handed[0])
            raise
        return handed[0]

    def _give(self, instance: Instance) -> None:
        # Handing it over directly stops a busy thread from taking it back before a waiter wakes.
        with self._lock:
            if not self._waiting:
                self._idle.append(instance)
                return
            turn, handed = self._waiting.popleft()
            handed.append(instance)
            turn.release()
