"""Selectors. Ours depend on their arguments alone, so a round that is repeated picks the same."""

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
    """Picks this fraction of the clients that reported, to the nearest, anew in each round."""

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
        def lot(client_id: str) -> bytes:  # unlike `random`, the same in every Python
            return hashlib.sha256(f"{self.seed} {round} {client_id}".encode()).digest()

        count = max(self.at_least, math.floor(self.fraction * len(reports) + 0.5))
        return _join_first(count, sorted(reports, key=lot))


@dataclasses.dataclass(frozen=True, slots=True)
class ByCapacity:
    """Picks the `count` clients that report the most. Those that gave no figure come last."""

    count: int
    _: dataclasses.KW_ONLY
    by: Literal["compute", "bandwidth", "examples"] | Callable[[Report], float | None] = "compute"

    def __post_init__(self) -> None:
        checks.integer("count", self.count)
        if not callable(self.by) and self.by not in _CAPACITIES:
            raise ValueError(f"by must be a function or one of {_CAPACITIES}, not {self.by!r}")

    def __call__(self, round: int, reports: Mapping[str, Report]) -> dict[str, Strategy]:
        def place(client_id: str) -> tuple[float, str]:
            report = reports[client_id]
            figure = self.by(report) if callable(self.by) else getattr(report, self.by)
            return math.inf if figure is None or math.isnan(figure) else -figure, client_id

        return _join_first(self.count, sorted(reports, key=place))


def _join_first(count: int, ranked: list[str]) -> dict[str, Strategy]:
    return {
        client_id: Strategy(Action.JOIN if place < count else Action.WAIT)
        for place, client_id in enumerate(ranked)
    }


def as_strategies(choice: Choice) -> dict[str, Strategy]:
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
