"""One instance of a version, which runs one batch of requests at a time."""

import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from servecore.cache.memoize.rows.columns import join
from servecore.errors import InferenceError
from servecore.models import forks
from servecore.models.backends.base import Backend, BatchBackend, InstanceSpec, Request, Tensors
from servecore.models.backends.device_tensors import host_copies, private_copy
from servecore.values import gpu
from servecore.values.cuda_streams import Streams

Result = TypeVar("Result")


class Instance:
    """Runs on its caller's thread, unless it is pinned to cores: then it has its own thread."""

    def __init__(
        self, backend: type[Backend], spec: InstanceSpec, cores: frozenset[int] | None
    ) -> None:
        self.name = spec.instance_name
        self._thread = ThreadPoolExecutor(1, "servecore-instance") if cores else None
        self._pid = os.getpid()
        on_cpu = spec.gpu is None and not spec.keeps_devices
        self._may_use_gpu = not (on_cpu and backend.is_self_contained)  # other code may use any
        try:
            if cores:  # threads that the backend starts inherit the affinity
                self._run(os.sched_setaffinity, 0, cores)
            self._thread_id = self._run(threading.get_ident) if cores else None
            self.backend = self._run(backend, spec)
            self._last_streams = self._run(Streams)
        except BaseException:
            self._stop_thread()
            raise
        # False for a subclass that overrides `infer`, which must see every request.
        self.takes_batches = type(self.backend).infer is BatchBackend.infer

    def infer(self, requests: list[Request]) -> list[Tensors | Exception]:
        """Return each request's outputs or error. Raises if the batch fails as a whole."""
        if self._thread and os.getpid() != self._pid:
            raise forks.lost("the thread that runs this model under its host policy")
        if not self.backend.takes_device_tensors:
            requests = [
                request._replace(inputs=host_copies(request.inputs)) for request in requests
            ]
        if self._thread:
            return self._run(Streams().run, self._infer_and_synchronise, requests)
        return self._infer_and_synchronise(requests)

    def stack(self, caller: int) -> str:
        """Format the calls in progress. `caller` is the id of the thread that called `infer`."""
        frame = sys._current_frames().get(self._thread_id or caller)
        elsewhere = self.backend._stack() if isinstance(self.backend, BatchBackend) else ""
        return elsewhere or "".join(traceback.format_stack(frame) if frame else ())

    def close(self) -> None:
        try:
            self._run(self.backend.close)
        finally:
            self._stop_thread()

    def _infer_and_synchronise(self, requests: list[Request]) -> list[Tensors | Exception]:
        """Return once the kernels that write the outputs have finished."""
        try:
            if self._may_use_gpu:  # those streams may still be writing the model's weights or state
                self._last_streams.synchronize()
            if isinstance(backend := self.backend, BatchBackend) and self.takes_batches:
                results = backend._infer_batch(requests)
            else:
                results = _infer_joined(backend, requests)
        finally:
            self._last_streams = Streams()
        for returned in results:
            if isinstance(returned, Mapping):  # otherwise `Signature.check_outputs` raises
                gpu.wait_for(returned.values())
        return results

    def _run(self, function: Callable[..., Result], *args: Any) -> Result:
        return self._thread.submit(function, *args).result() if self._thread else function(*args)

    def _stop_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()


def _infer_joined(backend: Backend, requests: list[Request]) -> list[Tensors | Exception]:
    """Run requests as one. Requires: they differ only in their rows."""
    first = requests[0]
    if len(requests) == 1:
        return [backend.infer(first.inputs, first.outputs, first.parameters)]
    inputs = {name: join([request.inputs[name] for request in requests]) for name in first.inputs}
    joined = backend.infer(inputs, first.outputs, first.parameters)
    joined = {name: joined[name] for name in first.outputs or joined}
    bounds = list(itertools.accumulate((request.rows or 0 for request in requests), initial=0))
    if any(len(output) != bounds[-1] for output in joined.values()):
        raise InferenceError("an output does not have a row for each row of the batch")
    # Copies, since a view would let one caller reach the others' rows.
    return [
        {name: private_copy(output[start:end]) for name, output in joined.items()}
        for start, end in itertools.pairwise(bounds)
    ]
