"""The coordinator: the steps of a round, and `run`, which is built from them."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from servecore import rpc
from servecore.errors import InvalidRequest
from servecore.fl import averaging, checks, publishing, selection
from servecore.fl.coordinator.checkpoints import Checkpoints, State
from servecore.fl.coordinator.clients import Expected, Seats
from servecore.fl.coordinator.model import Model
from servecore.fl.coordinator.progress import show
from servecore.fl.coordinator.round import Turn
from servecore.fl.coordinator.round_state import Board
from servecore.fl.errors import RoundFailed
from servecore.fl.publishing import Publish
from servecore.fl.records import Action, Report, Round, Stats, Strategy, Update
from servecore.malloc import keep_freed_memory
from servecore.rpc.checks import integer, seconds
from servecore.rpc.transport import wire
from servecore.rpc.transport.keys import PublicKeys, StrPath

Aggregator: TypeAlias = Callable[[Any, Sequence[Update]], Any]

_CALLS_A_CLIENT = 16
_REDIAL_SECONDS = 2.0  # ample for a live client to find a coordinator that has restarted
_log = logging.getLogger("servecore.fl")


class Coordinator:
    """Listens from the moment it is made, and resumes from `checkpoints` if there are any.

    `clients` is how many to expect, their ids, or a dict from id to public key. `deadline` bounds
    each of a round's two waits: for reports, and for updates. Call the steps from one thread.
    """

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        weights: Any = None,
        *,
        clients: Expected,
        min_clients: int = 1,
        deadline: float = 600.0,
        config: Mapping[str, Any] | None = None,
        selector: selection.Selector | None = None,
        aggregate: Aggregator | None = None,
        checkpoints: StrPath | None = None,
        keep_checkpoints: int = 2,
        keys: rpc.Keys | StrPath | None = None,
        allowed: PublicKeys | None = None,
        insecure: bool = False,
        max_message: int = 8 << 30,
        peer_timeout: float = 10.0,
    ) -> None:
        seats = Seats(clients, keys is not None, allowed)
        self._min_clients = integer("min_clients", min_clients)
        if self._min_clients > seats.count:
            raise ValueError(f"min_clients is {min_clients}, but there are {seats.count} clients")
        for name, function in (("selector", selector), ("aggregate", aggregate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")
        self._deadline = seconds("deadline", deadline)
        self._config = checks.config({} if config is None else config)
        self._selector = selection.join_all if selector is None else selector
        self._aggregate = averaging.fedavg if aggregate is None else aggregate
        keep, model = integer("keep_checkpoints", keep_checkpoints), Model.of(weights)
        self._history: list[Round] = []
        self._strategies: dict[str, Strategy] = {}
        self._turn: Turn | None = None
        self._checkpoints: Checkpoints | None = None
        self._saved: tuple[int, str, int] | None = None  # the last checkpoint's: see _save
        with contextlib.ExitStack() as stack:
            self._server = rpc.Server(
                address,
                keys=keys,
                allowed=seats.allowed,
                insecure=insecure,
                queue_size=_CALLS_A_CLIENT,
                max_message=max_message,
                max_clients=4096 + 2 * seats.count,
                peer_timeout=peer_timeout,
            )
            stack.callback(self._server.close)
            if (size := wire.size_of(wire.pack(model.to_send, "weights"))) > max_message:
                raise ValueError(f"the weights have {size:,} bytes. Raise max_message above that.")
            keep_freed_memory(size * (seats.count + 2))  # a round frees its updates together
            self._board = Board(seats, model, self._server)
            if checkpoints is not None:
                self._checkpoints = Checkpoints(checkpoints, keep)
                stack.callback(self._checkpoints.close)
                if state := self._checkpoints.load(model):
                    self._resume(state)
            self._server.start()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self.close(finish=error is None)

    @property
    def address(self) -> str:
        """Where it listens, with the port that it was given."""
        return self._server.address

    @property
    def round(self) -> int:
        """The round, from 1, that reports count for. Sending the strategies advances it."""
        return self._board.round

    @property
    def history(self) -> tuple[Round, ...]:
        return tuple(self._history)

    @property
    def weights(self) -> Any:
        """A copy of the model. Assign to it to replace the values, and checkpoint them."""
        return self._board.model.copy()

    @weights.setter
    def weights(self, weights: Any) -> None:
        try:
            model = self._board.model.successor(weights)
        except ValueError as error:
            raise InvalidRequest(f"these weights do not fit the model: {error}") from None
        self._save(model, self._history)
        self._board.model = model

    def stats(self) -> Stats:
        with self._board.lock:
            return Stats(**self._board.counts)

    def client_ids(self) -> list[str]:
        """Return, in order, the clients that are connected and have not been told to finish."""
        with self._board.lock:
            return [seat.client_id for seat in self._board.seats.active()]

    def collect_reports(self, *, timeout: float | None = None) -> dict[str, Report]:
        """Wait for every expected client or the deadline, and return this round's reports by id."""
        wait = self._deadline if timeout is None else seconds("timeout", timeout, zero=True)
        return self._board.collect_reports(self._min_clients, wait)

    def set_strategies(self, strategies: selection.Choice) -> None:
        """Add to what will be sent: a dict from id to strategy or action, or the ids that join."""
        chosen = selection.as_strategies(strategies)
        with self._board.lock:
            if unknown := [each for each in chosen if each not in self._board.seats.by_id]:
                raise InvalidRequest(f"there is a strategy for {unknown[0]!r}, which is no client")
        self._strategies |= {
            client_id: Strategy(each.action, config=self._config | checks.config(each.config))
            for client_id, each in chosen.items()
        }

    def send_strategies(self) -> int:
        """Start the round, and return its number. Those who reported and have none get WAIT."""
        self._save(self._board.model, self._history)
        self._turn = self._board.send(self._strategies)
        self._strategies = {}
        return self._turn.number

    def collect_updates(self, *, timeout: float | None = None) -> dict[str, Update]:
        """Wait for every live client that joined, or the deadline. Any later update is refused."""
        return self._end_turn(timeout).updates()

    def complete_round(self, *, publish: Publish | None = None) -> Round:
        """Collect the updates, aggregate, publish and checkpoint. Raises RoundFailed."""
        if publish is not None:
            publishing.check(publish, self._board.model.arrays)
        return self._complete(publish)

    def run(
        self,
        rounds: int,
        *,
        publish: Publish | None = None,
        progress: bool | Callable[[Round], object] = True,
        max_failures: int = 0,
        finish: bool = True,
    ) -> Any:
        """Run until the history has `rounds` that succeeded, and return the weights.

        It stops early if the selector tells every client to finish. It raises RoundFailed once
        more than `max_failures` rounds have failed in a row.
        """
        rounds, failures = integer("rounds", rounds, lowest=0), 0
        max_failures = integer("max_failures", max_failures, lowest=0)
        if publish is not None:
            publishing.check(publish, self._board.model.arrays)
        done = sum(entry.failure is None for entry in self._history)
        while done < rounds:
            reports = self.collect_reports()
            chosen = selection.as_strategies(self._selector(self.round, reports) if reports else ())
            self.set_strategies(chosen)
            self.send_strategies()
            leaving = {each for each in chosen if chosen[each].action is Action.FINISH}
            if reports and leaving >= reports.keys():
                break
            try:
                entry, failures, done = self._complete(publish), 0, done + 1
            except RoundFailed as failure:
                entry, failures = failure.round, failures + 1
                if failures > max_failures:
                    raise
                _log.warning("%s", failure)
            if callable(progress):
                progress(entry)
            elif progress:
                show(entry, done, rounds)
        if finish:
            self.finish()
        return self.weights

    def finish(self) -> None:
        """Send FINISH to every client, whether it is waiting, busy or yet to connect."""
        self._board.finish(_REDIAL_SECONDS if self._history else 0)

    def close(self, *, finish: bool = True) -> None:
        """Stop listening. With `finish=False`, the clients wait for a coordinator to come back."""
        with self._resources:
            if finish:
                self.finish()
            self._board.close()

    def _end_turn(self, timeout: float | None) -> Turn:
        if not (turn := self._turn):
            raise RuntimeError("no round is under way. Call send_strategies first.")
        left = turn.opened + self._deadline - time.monotonic()
        wait = left if timeout is None else seconds("timeout", timeout, zero=True)
        self._board.collect_updates(turn, wait)
        return turn

    def _complete(self, publish: Publish | None) -> Round:
        turn, model = self._end_turn(None), self._board.model
        if not (failure := turn.shortfall(self._min_clients)):
            model, failure = self._combine(turn)
        entry = turn.summary(failure)
        if publish is not None and not failure:
            # Before the checkpoint, so that a kill may repeat a version but cannot skip one.
            entry = dataclasses.replace(entry, version=publishing.publish(publish, model.arrays))
        if self._checkpoints:
            self._save(model, [*self._history, entry])
        self._board.model, self._turn = model, None
        self._history.append(entry)
        if failure:
            raise RoundFailed(entry)
        return entry

    def _combine(self, turn: Turn) -> tuple[Model, str | None]:
        model = self._board.model
        if self._aggregate is averaging.fedavg:  # without checking and copying it all again
            terms = [(each.arrays, each.examples) for each in turn.in_order().values()]
            return Model(averaging.weighted_mean(terms), model.build), None
        weights = self._aggregate(model.copy(), list(turn.updates().values()))
        try:
            return model.successor(weights), None
        except (TypeError, ValueError) as error:
            return model, f"in what aggregate returned, {error}"

    def _save(self, model: Model, history: list[Round]) -> None:
        board = self._board
        mark = board.round, model.token, len(history)
        if self._checkpoints and self._saved != mark:
            with board.lock:
                clients, counts = board.seats.save(), dict(board.counts)
            self._checkpoints.save(
                State(
                    round=board.round, model=model, clients=clients, counts=counts, history=history
                )
            )
            self._saved = mark

    def _resume(self, state: State) -> None:
        board = self._board
        board.round, board.model, self._history = state.round, state.model, state.history
        board.counts.update(state.counts)
        board.seats.restore(state.clients)
        if state.round > 1 and state.clients:  # those that never came were awaited already
            board.seats.expects_strangers = False
        self._saved = state.round, state.model.token, len(state.history)
