"""An event loop for a model with an `async def execute`."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any

from servecore.models import forks
from servecore.models.backends.streams import Streams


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

    def run(self, awaitable: Awaitable[Any]) -> Any:
        if os.getpid() != self._pid:
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise forks.lost("the event loop of this model's async execute")
        return asyncio.run_coroutine_threadsafe(_await(awaitable, Streams()), self._loop).result()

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
