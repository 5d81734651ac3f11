"""One round, from the sending of its strategies to its entry in the history."""

import dataclasses
import math
import time

from servecore.fl.coordinator.clients import Seat
from servecore.fl.coordinator.model import Model
from servecore.fl.records import Metrics, Round, Update
from servecore.fl.trees import Arrays, copies


@dataclasses.dataclass(frozen=True, slots=True)
class Contribution:
    arrays: Arrays
    examples: int
    metrics: Metrics


@dataclasses.dataclass(slots=True, eq=False)
class Turn:
    """The board's lock guards it while it is open. After that, only the coordinator uses it."""

    number: int
    ticket: str
    model: Model
    opened: float = dataclasses.field(default_factory=time.monotonic)
    joiners: dict[str, Seat] = dataclasses.field(default_factory=dict)
    taken: dict[str, Contribution] = dataclasses.field(default_factory=dict)
    missing: dict[str, str] = dataclasses.field(default_factory=dict)  # with the reasons

    def awaits(self, seat: Seat) -> bool:
        is_settled = seat.client_id in self.taken or seat.client_id in self.missing
        return self.joiners.get(seat.client_id) is seat and not is_settled

    def awaited(self) -> list[Seat]:
        return [seat for seat in self.joiners.values() if self.awaits(seat)]

    def in_order(self) -> dict[str, Contribution]:
        return {client_id: self.taken[client_id] for client_id in sorted(self.taken)}

    def updates(self) -> dict[str, Update]:
        """Return copies, so that no change to them reaches a later aggregation."""
        return {
            client_id: Update(
                client_id=client_id,
                weights=self.model.build(copies(each.arrays)),
                examples=each.examples,
                metrics=dict(each.metrics),
            )
            for client_id, each in self.in_order().items()
        }

    def shortfall(self, min_clients: int) -> str | None:
        if len(self.taken) < min_clients:
            return (
                f"{len(self.taken)} of the {len(self.joiners)} clients that were to join sent a "
                f"good update, and min_clients is {min_clients}"
            )
        has_examples = any(each.examples for each in self.taken.values())
        return None if has_examples else "its updates have no examples"

    def summary(self, failure: str | None) -> Round:
        taken = self.in_order()
        figures: dict[str, list[tuple[float, int]]] = {}
        for each in taken.values():
            for name, value in each.metrics.items():
                if each.examples and isinstance(value, float) and not math.isnan(value):
                    figures.setdefault(name, []).append((value, each.examples))
        return Round(
            number=self.number,
            participants=tuple(taken),
            missing=dict(sorted(self.missing.items())),
            examples=sum(each.examples for each in taken.values()),
            metrics={
                name: sum(value * count for value, count in pairs) / sum(n for _, n in pairs)
                for name, pairs in figures.items()
            },
            client_metrics={client_id: each.metrics for client_id, each in taken.items()},
            seconds=time.monotonic() - self.opened,
            failure=failure,
        )
