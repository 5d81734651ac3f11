"""One round, from sending its strategies to making its entry in the history."""

import dataclasses
import math
import time

from servecore.fl.coordinator.clients import ClientState
from servecore.fl.coordinator.model import Model
from servecore.fl.records import Metrics, Round, Update
from servecore.fl.trees import Arrays, copies


@dataclasses.dataclass(frozen=True, slots=True)
class AcceptedUpdate:
    arrays: Arrays
    examples: int
    metrics: Metrics


@dataclasses.dataclass(slots=True, eq=False)
class ActiveRound:
    """The clients that were told to join a round, and what each has sent.

    While the round accepts updates, `RoundState.lock` guards it. Afterwards, only the coordinator's
    thread uses it.
    """

    number: int
    ticket: str
    model: Model
    started: float = dataclasses.field(default_factory=time.monotonic)
    selected: dict[str, ClientState] = dataclasses.field(default_factory=dict)
    accepted: dict[str, AcceptedUpdate] = dataclasses.field(default_factory=dict)
    missing: dict[str, str] = dataclasses.field(default_factory=dict)  # client id to reason

    def awaits(self, client: ClientState) -> bool:
        """Tell whether the round is still waiting for an update from this client."""
        has_outcome = client.client_id in self.accepted or client.client_id in self.missing
        return self.selected.get(client.client_id) is client and not has_outcome

    def awaited(self) -> list[ClientState]:
        return [client for client in self.selected.values() if self.awaits(client)]

    def in_order(self) -> dict[str, AcceptedUpdate]:
        return {client_id: self.accepted[client_id] for client_id in sorted(self.accepted)}

    def updates(self) -> dict[str, Update]:
        """Return copies of the updates, so that changing them cannot affect a later aggregation."""
        return {
            client_id: Update(
                client_id=client_id,
                weights=self.model.build(copies(each.arrays)),
                examples=each.examples,
                metrics=dict(each.metrics),
            )
            for client_id, each in self.in_order().items()
        }

    def failure_reason(self, min_clients: int) -> str | None:
        """Say why the updates are not enough to aggregate, or return None if they are."""
        if len(self.accepted) < min_clients:
            return (
                f"{len(self.accepted)} of the {len(self.selected)} clients that were to join sent "
                f"a good update, and min_clients is {min_clients}"
            )
        has_examples = any(each.examples for each in self.accepted.values())
        return None if has_examples else "its updates have no examples"

    def summary(self, failure: str | None) -> Round:
        accepted = self.in_order()
        samples: dict[str, list[tuple[float, int]]] = {}
        for each in accepted.values():
            for name, value in each.metrics.items():
                if each.examples and isinstance(value, float) and not math.isnan(value):
                    samples.setdefault(name, []).append((value, each.examples))
        return Round(
            number=self.number,
            participants=tuple(accepted),
            missing=dict(sorted(self.missing.items())),
            examples=sum(each.examples for each in accepted.values()),
            metrics={
                name: sum(value * count for value, count in pairs) / sum(n for _, n in pairs)
                for name, pairs in samples.items()
            },
            client_metrics={client_id: each.metrics for client_id, each in accepted.items()},
            seconds=time.monotonic() - self.started,
            failure=failure,
        )
