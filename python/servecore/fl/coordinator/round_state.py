"""What the coordinator's thread and its handlers share: reports in, strategies out, updates in.

One lock guards it all. It is never held while waiting, checking tensors or sending, and a client
that waits for its strategy holds a future and no thread. So nothing delays a report.
"""

import contextlib
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from servecore.errors import InvalidRequest
from servecore.fl import checks, trees
from servecore.fl.coordinator.clients import Seat, Seats
from servecore.fl.coordinator.model import Model
from servecore.fl.coordinator.round import Contribution, Turn
from servecore.fl.errors import UpdateRefused
from servecore.fl.messages import DISMISSAL, Await, CheckIn, Facts, Orders, Stamp, Submit
from servecore.fl.records import Action, Report, Strategy
from servecore.rpc import Busy, Member, PeerLost, Presence, Refused, Server, typed

_log = logging.getLogger("servecore.fl")


class Board:
    def __init__(self, seats: Seats, model: Model, server: Server) -> None:
        self.lock = threading.Condition()
        self.seats, self.model = seats, model
        self.round = 1  # the one that reports count for
        self.counts: Counter[str] = Counter()
        self._server = server
        self._turn: Turn | None = None  # while updates are taken
        self._is_finished = self._is_closed = False
        server.watch(self._on_presence)
        typed.handle(server, CheckIn, self._on_check_in)
        typed.handle(server, Await, self._on_await)
        typed.handle(server, Submit, self._on_submit)

    def collect_reports(self, min_clients: int, seconds: float) -> dict[str, Report]:
        def is_complete() -> bool:
            active = self.seats.active()
            has_all = all(seat.has_reported for seat in active) and not self.seats.is_anyone_due()
            return has_all and len(active) >= min_clients

        with self.lock:
            self._wait(is_complete, seconds)
            return {
                seat.client_id: Report(
                    client_id=seat.client_id, round=self.round, **checks.facts(seat.facts)
                )
                for seat in self.seats.active()
                if seat.has_reported
            }

    def send(self, strategies: Mapping[str, Strategy]) -> Turn:
        """Open the next round. A client that has reported and has no strategy is told to wait."""
        self.end_turn()
        ticket, weights, replies = os.urandom(16).hex(), self.model.to_send, []
        with self.lock:
            self._check_open()
            self._turn = turn = Turn(self.round, ticket, self.model)
            self.round += 1
            if strategies:
                self.seats.give_up_on_the_absent()
            for client_id, seat in self.seats.by_id.items():
                had_reported, seat.has_reported = seat.has_reported, False
                if seat.is_finished or not (had_reported or client_id in strategies):
                    continue
                strategy = strategies.get(client_id) or Strategy(Action.WAIT)
                if joins := strategy.action is Action.JOIN:
                    turn.joiners[client_id] = seat
                seat.orders = Orders(
                    Stamp(ticket, turn.number, turn.model.token, seat.facts),
                    strategy.action.value,
                    dict(strategy.config),
                    weights if joins else None,
                )
                replies.append((seat.waiter, seat.orders))
                seat.waiter = None
        for waiter, orders in replies:
            if waiter:
                waiter.set_result(orders)
        return turn

    def collect_updates(self, turn: Turn, seconds: float) -> None:
        with self.lock:
            self._wait(lambda: not any(map(self.seats.is_present, turn.awaited())), seconds)
        self.end_turn()

    def end_turn(self) -> None:
        with self.lock:
            turn, self._turn = self._turn, None
            if not turn:
                return
            for seat in turn.awaited():
                is_present = self.seats.is_present(seat)
                turn.missing[seat.client_id] = "it missed the deadline" if is_present else "it left"
            for seat in turn.joiners.values():
                if seat.orders and not seat.is_finished:  # too late for one that has not fetched it
                    seat.orders = Orders(seat.orders.stamp, Action.WAIT.value, {}, None)

    def finish(self, seconds: float) -> None:
        """Tell every client to exit. Those of a job that has just resumed get `seconds` to dial."""
        self.end_turn()
        with self.lock:
            if self._is_finished or self._is_closed:
                return
            self._is_finished = True
            self.lock.notify_all()
            members, waiters = list(self.seats.present.values()), self._take_waiters()
        for waiter in waiters:
            waiter.set_result(self._farewell())
        for member in members:
            self._dismiss(member)
        with self.lock:
            seats = self.seats.by_id
            self.lock.wait_for(lambda: not any(seat.is_due for seat in seats.values()), seconds)

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self.lock.notify_all()
            waiters = self._take_waiters()
        for waiter in waiters:
            waiter.set_exception(PeerLost("the coordinator is closed"))

    def _take_waiters(self) -> list[Future[Orders | None]]:
        waiters = [seat.waiter for seat in self.seats.by_id.values() if seat.waiter]
        for seat in self.seats.by_id.values():
            seat.waiter = None
        return waiters

    def _check_open(self) -> None:
        if self._is_closed:
            raise PeerLost("the coordinator is closed")
        if self._is_finished:
            raise RuntimeError("the clients were told to finish. Use run(finish=False) to go on.")

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> None:
        self.lock.wait_for(lambda: self._is_closed or self._is_finished or is_over(), seconds)
        self._check_open()

    def _farewell(self) -> Orders:
        return Orders(Stamp("", self.round, "", {}), Action.FINISH.value, {}, None)

    def _dismiss(self, member: Member) -> None:
        with contextlib.suppress(PeerLost, Busy):
            self._server.send(DISMISSAL, client=member.id)

    def _on_presence(self, member: Member, presence: Presence) -> None:
        with self.lock:
            if presence is Presence.JOINED:
                self.seats.present[member.group] = member
                with contextlib.suppress(Refused, Busy):  # its first request is told why
                    self.seats.admit(member)
                if self._is_finished:
                    self._dismiss(member)
            else:
                self.seats.present.pop(member.group, None)
            self.lock.notify_all()

    def _note(self, seat: Seat, facts: Facts, last: Stamp | None) -> None:
        if last and (last.round, last.model) == (self.round, self.model.token):
            facts = last.facts  # a restart has undone this round, so the client's news is too new
        seat.facts = seat.facts | checks.facts(facts)
        seat.has_reported = True
        self.lock.notify_all()

    def _on_check_in(self, member: Member, ask: CheckIn) -> int:
        with self.lock:
            seat = self.seats.admit(member)
            if ask.round not in (None, self.round):
                raise InvalidRequest(
                    f"the report is for round {ask.round}, and reports now count for {self.round}"
                )
            self._note(seat, ask.facts, ask.last)
            return self.round

    def _on_await(self, member: Member, ask: Await) -> Orders | Future[Orders | None]:
        with self.lock:
            seat = self.seats.admit(member)
            if self._is_finished:
                return self._farewell()
            if self._is_closed:
                raise PeerLost("the coordinator is closed")
            seen = ask.last.ticket if ask.last else None
            if seat.orders and (seat.orders.stamp.ticket != seen or seat.is_finished):
                return seat.orders
            if ask.facts is not None:
                self._note(seat, ask.facts, ask.last)
            if self._turn and self._turn.awaits(seat):
                self._turn.missing[seat.client_id] = "it sent no update"
                self.lock.notify_all()
            waiter: Future[Orders | None] = Future()
            replaced, seat.waiter = seat.waiter, waiter
        if replaced:
            replaced.set_result(None)
        return waiter

    def _on_submit(self, member: Member, ask: Submit) -> tuple[str, str] | None:
        try:
            self._take(member, ask)
        except UpdateRefused as refusal:
            with self.lock:
                self.counts[refusal.reason] += 1
            _log.info("refused an update: %s", refusal)
            return refusal.reason, str(refusal)
        return None

    def _take(self, member: Member, ask: Submit) -> None:
        with self.lock:
            if not (place := self._place(member, ask)):
                return
        seat, turn = place
        try:
            contribution = Contribution(
                trees.conform(ask.arrays, turn.model.arrays),
                checks.examples("examples", ask.examples),
                checks.metrics("metrics", ask.metrics),
            )
        except (TypeError, ValueError) as error:
            with self.lock:
                if self._turn is turn and seat.client_id not in turn.taken:
                    turn.missing[seat.client_id] = f"its update was refused: {error}"
                    self.lock.notify_all()
            message = f"the update of {seat.client_id!r} for round {turn.number} is invalid"
            raise UpdateRefused("invalid", f"{message}: {error}") from None
        with self.lock:
            if self._place(member, ask):  # again, since the lock was let go
                seat.accepted = turn.ticket, ask.serial
                turn.taken[seat.client_id] = contribution
                turn.missing.pop(seat.client_id, None)
                self.counts["accepted"] += 1
                self.lock.notify_all()

    def _place(self, member: Member, ask: Submit) -> tuple[Seat, Turn] | None:
        """Return where an update belongs, or None for a retry of one that was accepted."""
        try:
            seat = self.seats.admit(member)
        except (Refused, Busy) as error:
            raise UpdateRefused("unknown", f"the update's client is unknown: {error}") from None
        who, turn, stamp = repr(seat.client_id), self._turn, ask.last
        if not stamp:
            raise UpdateRefused("unselected", f"{who} has not been told to join a round")
        if seat.accepted == (stamp.ticket, ask.serial):
            return None
        if seat.accepted[0] == stamp.ticket:
            raise UpdateRefused("duplicate", f"round {stamp.round} already has an update of {who}")
        if not turn or turn.ticket != stamp.ticket:
            is_undone = stamp.round >= (turn.number if turn else self.round)
            fate = "is being repeated after a restart" if is_undone else "is over"
            raise UpdateRefused("late", f"the update of {who} is late: round {stamp.round} {fate}")
        if turn.joiners.get(seat.client_id) is not seat:
            raise UpdateRefused("unselected", f"{who} was not told to join round {stamp.round}")
        return seat, turn
