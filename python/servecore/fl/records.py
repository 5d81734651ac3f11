"""What the coordinator and its clients hand to their callers."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, TypeAlias

Metrics: TypeAlias = Mapping[str, float | str]


class Action(enum.Enum):
    """What a client is to do in a round."""

    JOIN = "join"  # train, and send an update
    WAIT = "wait"  # only keep up the heartbeat
    FINISH = "finish"  # exit


@dataclasses.dataclass(frozen=True)
class Strategy:
    """An action for one client, with a config that is laid over the coordinator's."""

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
    """All that a client has said of itself. What it has never given is None."""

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
    """One entry of the history."""

    number: int
    participants: tuple[str, ...]  # those whose updates were accepted
    missing: Mapping[str, str]  # the others who were to join, and why each gave none
    examples: int
    metrics: Mapping[str, float]  # the participants' means, weighted by examples
    client_metrics: Mapping[str, Metrics]
    seconds: float  # from sending the strategies to having the new weights
    failure: str | None = None
    version: int | None = None  # that it was published as


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """Counts of updates: those accepted, and those refused for each reason."""

    accepted: int = 0
    duplicate: int = 0
    late: int = 0
    unknown: int = 0
    unselected: int = 0
    invalid: int = 0
