"""An event loop for a model with an `async def execute`."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any

from servecore.models import forks
from servecore.models.backends.streams import Streams


class Loop:
    """Runs in a thread of its own, since the caller's thread may be running a loop already.

    It lasts as long as the instance, so a model may keep tasks and connections between requests.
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
        """Cancel the tasks that are left, and wait for them."""
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            # Entering the runner is what makes it clean up.
            while not self._closing.done():
                try:
                    self._loop.run_until_complete(self._closing)
                except (SystemExit, KeyboardInterrupt, RuntimeError):
                    continue  # the model exited or stopped the loop, and requests still need it


async def _await(awaitable: Awaitable[Any], streams: Streams) -> Any:
    with streams.current():
        return await awaitable
