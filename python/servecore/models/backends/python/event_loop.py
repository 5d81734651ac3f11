"""An event loop for a model with an `async def execute`."""

import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Awaitable
from typing import Any

from servecore.models import forks
from servecore.values.cuda_streams import Streams


class EventLoopThread:
    """An event loop on its own thread, since the caller's thread may already be running a loop.

    The loop lasts as long as the instance, so a model may keep tasks and connections between
    requests.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._thread = threading.Thread(target=self._serve, name=f"servecore-{name}", daemon=True)
        self._thread.start()
        self._pid = os.getpid()
        self._running: Awaitable[Any] | None = None

    def run(self, awaitable: Awaitable[Any]) -> Any:
        if os.getpid() != self._pid:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise forks.lost("the event loop of this model's async execute")
        try:
            self._running = awaitable
            awaiting = _await(awaitable, Streams())
            return asyncio.run_coroutine_threadsafe(awaiting, self._loop).result()
        finally:
            self._running = None

    def stack(self) -> str:
        """Format where the coroutine that `run` was given is now, if there is one."""
        coroutine: Any = self._running
        if getattr(coroutine, "cr_running", False):  # it is blocking the loop
            return "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0]))
        frames = []
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return "".join(traceback.StackSummary.extract(frames).format())

    def close(self) -> None:
        """Stop the loop, cancelling the remaining tasks and waiting for them to end."""
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            # The runner is here for its exit, which cancels the remaining tasks and closes the
            # loop.
            while not self._closing.done():
                try:
                    self._loop.run_until_complete(self._closing)
                except (SystemExit, KeyboardInterrupt, RuntimeError):
                    continue  # The model exited or stopped the loop. Later requests still need it.


async def _await(awaitable: Awaitable[Any], streams: Streams) -> Any:
    with streams.current():
        return await awaitable
