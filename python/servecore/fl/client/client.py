"""The client: reports, waits for its strategy, and sends updates. It only dials out."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeAlias

from servecore import _core, rpc
from servecore.fl import checks, messages, trees
from servecore.fl.client.connection import Connection, Dismissed, Request
from servecore.fl.errors import UpdateRefused
from servecore.fl.messages import Await, CheckIn, Facts, Orders, Stamp, Submit
from servecore.fl.records import Action, Assignment
from servecore.rpc.checks import integer, seconds
from servecore.rpc.transport.keys import PublicKeys, StrPath

Train: TypeAlias = Callable[[Any, dict[str, Any]], tuple[Any, int, Mapping[str, Any] | None]]

_log = logging.getLogger("servecore.fl")


class Client:
    """Connects in the background, and again whenever the coordinator restarts.

    `timeout` is how long the coordinator may be out of reach, and the default for each step.
    Another thread may call `report` and `close`.
    """

    def __init__(
        self,
        address: str,
        *,
        client_id: str,
        keys: rpc.Keys | StrPath | None = None,
        server_key: PublicKeys | None = None,
        transport: Literal["auto", "tcp"] = "auto",
        timeout: float = 600.0,
        peer_timeout: float = 10.0,
    ) -> None:
        self._id, self._timeout = checks.client_id(client_id), seconds("timeout", timeout)
        self._facts: Facts = {}  # all of them, since a coordinator that restarts may have none
        self._is_unanswered = False  # it has reported since its last strategy
        self._last: Stamp | None = None
        self._waiting: Request | None = None
        client = rpc.Client(
            [address],
            group=messages.new_group(self._id),
            rank=0,
            world_size=1,
            keys=keys,
            server_key=server_key,
            transport=transport,
            peer_timeout=peer_timeout,
        )
        self._connection = Connection(client, self._timeout, peer_timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def client_id(self) -> str:
        return self._id

    @property
    def round(self) -> int:
        """The round of its last strategy, or 0."""
        return self._last.round if self._last else 0

    def report(
        self,
        *,
        round: int | None = None,
        device: str | None = None,
        compute: float | None = None,
        bandwidth: float | None = None,
        examples: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Report for the coming round, and return its number. What is left out stays as it was.

        With `round`, a report that would count for any other raises InvalidRequest.
        """
        given = {"device": device, "compute": compute, "bandwidth": bandwidth}
        news = checks.facts(given | {"examples": examples, "metrics": metrics})
        ask = CheckIn(
            self._facts | news, None if round is None else integer("round", round), self._last
        )
        try:
            number: int = self._connection.answer(Request(ask), self._seconds(timeout))
        except Dismissed:
            return self.round + 1
        self._facts |= news  # and no more, since `run` may have added its own meanwhile
        self._is_unanswered = True
        if waiting := self._waiting:  # in case it has to be asked again
            waiting.ask = Await(self._facts, self._last)
        return number

    def wait_for_strategy(self, *, timeout: float | None = None) -> Assignment:
        """Return this client's next strategy. After an rpc.Timeout, it is safe to call again."""
        return self._wait(self._seconds(timeout))

    def send_update(
        self,
        weights: Any,
        examples: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Send the result of the round that it last joined. Raises UpdateRefused, saying why."""
        self._submit(self._update(weights, examples, metrics), self._seconds(timeout))

    def run(
        self,
        train: Train,
        *,
        report: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
    ) -> None:
        """Take part until told to finish, and then close.

        `train(weights, config)` returns `(weights, examples, metrics)`, and `config["round"]` is
        the round's number. Each report has the last examples and metrics, and what `report` gives:
        a dict with any of device, compute, bandwidth, examples and metrics, or a function for one.
        """
        with self:
            if not callable(train):
                raise TypeError(f"train must be a function, not {type(train).__name__}")
            done: tuple[int, str, bytes] | None = None
            update: Submit | None = None
            while True:
                if report is not None:
                    self._facts |= checks.facts(report() if callable(report) else report)
                self._is_unanswered = True
                strategy = self._wait(math.inf)
                if strategy.action is Action.FINISH:
                    return
                if strategy.action is Action.WAIT:
                    continue
                assert self._last
                # Training again for a round that a restart undid would advance train's own state.
                task = self._last.round, self._last.model, _core.encode(strategy.config)
                if not update or task != done:
                    update = None  # frees its tensors before train makes more
                    update, done = self._train(train, strategy), task
                del strategy
                self._facts |= {"examples": update.examples, "metrics": update.metrics}
                try:
                    self._submit(dataclasses.replace(update, last=self._last), math.inf)
                except UpdateRefused as refusal:
                    _log.warning("%s", refusal)

    def close(self) -> None:
        self._connection.close()

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else seconds("timeout", timeout)

    def _wait(self, timeout: float) -> Assignment:
        orders: Orders | None = None
        while not orders:
            if not self._waiting:
                ask = Await(self._facts if self._is_unanswered else None, self._last)
                self._waiting = Request(ask, outlives_timeout=True)
            try:
                orders = self._connection.answer(self._waiting, timeout)
            except Dismissed:
                return Assignment(Action.FINISH, round=self.round + 1)
            self._waiting = None
        self._last, self._is_unanswered = orders.stamp, False
        return Assignment(
            Action(orders.action), config=orders.config, round=self.round, weights=orders.weights
        )

    def _train(self, train: Train, strategy: Assignment) -> Submit:
        result = train(strategy.weights, {"round": strategy.round, **strategy.config})
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"train must return (weights, examples, metrics), not {result!r:.200}")
        return self._update(*result)

    def _update(self, weights: Any, examples: int, metrics: Mapping[str, Any] | None) -> Submit:
        return Submit(
            os.urandom(8).hex(),
            self._last,
            trees.split(weights).arrays,
            checks.examples("examples", examples),
            checks.metrics("metrics", {} if metrics is None else metrics),
        )

    def _submit(self, update: Submit, timeout: float) -> None:
        try:
            refusal = self._connection.answer(Request(update), timeout)
        except Dismissed:
            refusal = "late", f"the update of {self._id!r} is late: the coordinator has finished"
        if refusal:
            raise UpdateRefused(*refusal)
