"""One streaming call, whose requests run concurrently and are answered in order."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from grpc import StatusCode, aio

from servecore.serve.grpc.statuses import GrpcError

Answer = bytes | GrpcError  # a response, or the status that ends the call


class Stream:
    """While its unanswered requests are at either limit it reads no more, so the client waits."""

    def __init__(
        self,
        context: Any,
        answer: Callable[[bytes], Coroutine[Any, Any, Answer]],
        *,
        max_requests: int,
        max_bytes: int,
    ) -> None:
        self._context, self._answer = context, answer
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._unanswered: dict[asyncio.Task[Answer], int] = {}  # the size of each one's request
        self._answered = asyncio.Event()
        self._order = asyncio.Queue[asyncio.Task[Answer] | None]()  # None follows the last

    async def run(self, stopping: asyncio.Future[None]) -> None:
        """Once `stopping` is done, answer the requests that have been read, and end the call."""
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._order.put_nowait(None))
        stopping.add_done_callback(reader.cancel)
        try:
            while task := await self._order.get():
                if isinstance(answer := await task, GrpcError):
                    raise answer
                await self._context.write(answer)
                del self._unanswered[task]
                self._answered.set()
            if reader.cancelled():
                raise GrpcError(StatusCode.UNAVAILABLE, "the server is stopping")
            reader.result()
        except aio.InternalError:  # a write failed
            raise GrpcError(StatusCode.CANCELLED, "the client has left") from None
        finally:
            stopping.remove_done_callback(reader.cancel)
            for unfinished in reader, *self._unanswered:
                unfinished.cancel()

    async def _read(self) -> None:
        while (data := await self._context.read()) is not aio.EOF:
            self._unanswered[task := asyncio.create_task(self._answer(data))] = len(data)
            self._order.put_nowait(task)
            while self._is_full():
                self._answered.clear()
                await self._answered.wait()

    def _is_full(self) -> bool:
        sizes = self._unanswered.values()
        return len(sizes) >= self._max_requests or sum(sizes) > self._max_bytes
