"""The public records: strategies, reports, updates, history entries and statistics."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, TypeAlias

Metrics: TypeAlias = Mapping[str, float | str]


class Action(enum.Enum):
    """What a client is to do in a round."""

    JOIN = "join"  # train, and send an update
    WAIT = "wait"  # skip this round, but stay connected
    FINISH = "finish"  # exit


@dataclasses.dataclass(frozen=True)
class Strategy:
    """An action for one client. Keys in its `config` override the coordinator's config."""

    action: Action
    _: dataclasses.KW_ONLY
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.action, Action):
            raise TypeError(f"an action is fl.JOIN, fl.WAIT or fl.FINISH, not {self.action!r:.200}")
        if not isinstance(self.config, Mapping):
            raise TypeError(f"config must be a dict, not {type(self.config).__name__}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assignment(Strategy):
    """A strategy as its client receives it. Only JOIN comes with weights."""

    round: int
    weights: Any = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The latest values that a client has reported. A field that it has never given is None."""

    client_id: str
    round: int
    device: str | None = None
    compute: float | None = None
    bandwidth: float | None = None
    examples: int | None = None
    metrics: Metrics = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Update:
    """One client's weights after training, in the model's structure, dtypes and shapes."""

    client_id: str
    weights: Any = dataclasses.field(repr=False)
    examples: int
    metrics: Metrics = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Round:
    """The result of one round, as an entry of `Coordinator.history`."""

    number: int
    participants: tuple[str, ...]  # the clients whose updates were accepted
    missing: Mapping[str, str]  # the other clients told to join, each with the reason
    examples: int
    metrics: Mapping[str, float]  # means over the participants, weighted by examples
    client_metrics: Mapping[str, Metrics]
    seconds: float  # from sending the strategies to having the new weights
    failure: str | None = None  # why the round failed, if it did
    version: int | None = None  # the model version that it was published as


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """Counts of updates: those accepted, and those refused for each reason."""

    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    unknown: int = 0
    unselected: int = 0
    invalid: int = 0
