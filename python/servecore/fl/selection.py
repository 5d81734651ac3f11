"""Selectors, which choose the clients that join a round.

Each depends only on its arguments, so a round that is repeated after a restart picks the same
clients.
"""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias

from servecore.fl.records import Action, Report, Strategy
from servecore.rpc import checks

Choice: TypeAlias = Mapping[str, Strategy | Action] | Iterable[str]
Selector: TypeAlias = Callable[[int, Mapping[str, Report]], Choice]

_CAPACITIES = ("compute", "bandwidth", "examples")


def join_all(round: int, reports: Mapping[str, Report]) -> dict[str, Strategy]:
    return _join_first(len(reports), list(reports))


@dataclasses.dataclass(frozen=True, slots=True)
class RandomFraction:
    """Picks a random `fraction` of the clients that reported, anew in each round.

    The number is rounded to the nearest integer, and raised to `at_least`.
    """

    fraction: float
    _: dataclasses.KW_ONLY
    seed: int = 0
    at_least: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, numbers.Real) or not 0 < self.fraction <= 1:
            raise ValueError(f"fraction must be above 0 and up to 1, not {self.fraction!r}")
        checks.integer("seed", self.seed, lowest=0)
        checks.integer("at_least", self.at_least)

    def __call__(self, round: int, reports: Mapping[str, Report]) -> dict[str, Strategy]:
        def random_key(client_id: str) -> bytes:  # Unlike `random`, this is stable across Pythons.
            return hashlib.sha256(f"{self.seed} {round} {client_id}".encode()).digest()

        count = max(self.at_least, math.floor(self.fraction * len(reports) + 0.5))
        return _join_first(count, sorted(reports, key=random_key))


@dataclasses.dataclass(frozen=True, slots=True)
class ByCapacity:
    """Picks the `count` clients with the highest value of `by`. Those with no value rank last."""

    count: int
    _: dataclasses.KW_ONLY
    by: Literal["compute", "bandwidth", "examples"] | Callable[[Report], float | None] = "compute"

    def __post_init__(self) -> None:
        checks.integer("count", self.count)
        if not callable(self.by) and self.by not in _CAPACITIES:
            raise ValueError(f"by must be a function or one of {_CAPACITIES}, not {self.by!r}")

    def __call__(self, round: int, reports: Mapping[str, Report]) -> dict[str, Strategy]:
        def sort_key(client_id: str) -> tuple[float, str]:
            report = reports[client_id]
            capacity = self.by(report) if callable(self.by) else getattr(report, self.by)
            return math.inf if capacity is None or math.isnan(capacity) else -capacity, client_id

        return _join_first(self.count, sorted(reports, key=sort_key))


def _join_first(count: int, ranked: list[str]) -> dict[str, Strategy]:
    return {
        client_id: Strategy(Action.JOIN if index < count else Action.WAIT)
        for index, client_id in enumerate(ranked)
    }


def as_strategies(choice: Choice) -> dict[str, Strategy]:
    """Normalize what a selector returns to a dict from client id to Strategy."""
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        raise TypeError(
            "strategies must be a dict from client id to strategy, or a list of the ids that join, "
            f"not {type(choice).__name__}"
        )
    given = choice if isinstance(choice, Mapping) else dict.fromkeys(choice, Action.JOIN)
    return {
        client_id: each if isinstance(each, Strategy) else Strategy(each)
        for client_id, each in given.items()
    }
