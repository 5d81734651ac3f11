"""A client's requests, which are repeated across outages and restarts of the coordinator."""

import contextlib
import math
import time
from concurrent.futures import Future
from typing import Any

from servecore import rpc
from servecore.fl.messages import DISMISSAL
from servecore.rpc.checks import MAX_SECONDS
from servecore.rpc.typed import Caller
from servecore.rpc.typed import TypedRequest as Ask

_GLANCE_SECONDS = 0.1  # between looks at whether the coordinator is there, or has dismissed us
_RETRY_SECONDS = 0.05


class Dismissed(Exception):
    """The coordinator has finished, and may be gone."""


class Request:
    """One request, which may be waited for again after a Timeout."""

    def __init__(self, ask: Ask[Any], *, outlives_timeout: bool = False) -> None:
        self.ask, self.outlives_timeout = ask, outlives_timeout
        self.future: Future[Any] | None = None


class Connection:
    def __init__(self, client: rpc.Client, patience: float, peer_timeout: float) -> None:
        self._client = client
        self._caller, self._patience = Caller(client), patience
        # Our id may be held by a dead process whose heartbeat has not yet run out.
        self._busy_seconds = 1.5 * peer_timeout
        self._is_dismissed = self._is_closed = False

    def answer(self, request: Request, timeout: float) -> Any:
        """Raises Dismissed, Refused, Timeout, or PeerLost if the coordinator stays out of reach.

        A request that ends with a finite timeout is never left in flight, since its caller may
        then change the tensors that it is sent from.
        """
        is_bounded = not request.outlives_timeout and timeout < math.inf
        heard = time.monotonic()
        deadline, busy_until = heard + timeout, None
        while not self._is_dismissed:
            if not request.future:
                left = MAX_SECONDS if request.outlives_timeout else deadline - time.monotonic()
                seconds = min(max(left, _RETRY_SECONDS), MAX_SECONDS)
                request.future = self._caller.submit(request.ask, timeout=seconds)
            with contextlib.suppress(TimeoutError):
                left = _GLANCE_SECONDS if is_bounded else deadline - time.monotonic()
                request.future.exception(min(_GLANCE_SECONDS, left))
            if request.future.done():
                future, request.future = request.future, None
                try:
                    return self._caller.result(future)
                except rpc.Busy as error:
                    busy_until = busy_until or time.monotonic() + self._busy_seconds
                    time.sleep(_RETRY_SECONDS)
                    if time.monotonic() + _GLANCE_SECONDS >= min(busy_until, deadline):
                        raise rpc.Refused(str(error)) from None
                except rpc.PeerLost:
                    time.sleep(_RETRY_SECONDS)
            if self._has_dismissal():
                break
            if is_bounded and request.future:
                continue  # until RPC ends it, at its own deadline
            try:
                self._client.connect(timeout=0.001)
                heard = time.monotonic()
            except rpc.PeerLost:
                if self._is_closed or time.monotonic() >= min(heard + self._patience, deadline):
                    raise
            else:
                if heard >= deadline:
                    address = self._client.servers[0]
                    raise rpc.Timeout(f"the coordinator at {address} sent nothing in {timeout:g} s")
        raise Dismissed

    def _has_dismissal(self) -> bool:
        for _ in range(2):  # the first may only say that the coordinator has gone
            with contextlib.suppress(rpc.PeerLost, rpc.Timeout):
                self._is_dismissed |= self._client.recv(timeout=0).value == DISMISSAL
        return self._is_dismissed

    def close(self) -> None:
        self._is_closed = True
        self._client.close()
