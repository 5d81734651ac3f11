"""Every kind of request, and its reply.

Shard 0 is the leader. It decides each step, and the trainers carry its decision to the others. A
trainer stages gradients on every shard before it asks for a step, so no shard is ever more than one
decision behind, and any request that brings the latest lets it catch up.
"""

from typing import Any, NamedTuple, TypeAlias

from servecore.ps.specs import Array, Spec
from servecore.rpc.typed import TypedRequest as Ask
from servecore.rpc.typed import record

LEADER = 0
TRAINERS = "trainers"  # their RPC group
VERSION = 1
MAX_OFFERS = 256  # of one trainer, that are not yet read

Gradient: TypeAlias = tuple[Array | None, Array]  # a table's ids, and the values
Answer: TypeAlias = tuple[int, Any]  # a Reading
Failure: TypeAlias = tuple[str, str]  # an error's type and message
Cursor: TypeAlias = tuple[int, int]  # the task that restored a table, and the table's clock


@record
class Decision:
    tick: int = 0  # counts decisions, and never goes back as `step` does on a restore
    step: int = 0  # the global step after it
    tickets: tuple[tuple[int, int], ...] = ()  # each participant's rank, and what it staged
    restored: int = 0  # the task whose loaded variables replace the present ones


# To any shard.


@record
class Description:
    version: int
    instance: str  # new with each start
    layout: tuple[str, ...]  # every shard's instance, once a client has joined
    trainers: int
    mode: str


@record
class Describe(Ask[Description]):
    pass


@record
class Attach(Ask[None]):
    layout: tuple[str, ...]


@record
class Ping(Ask[None]):
    pass


@record
class Shutdown(Ask[None]):
    pass


@record
class Declare(Ask[None]):
    spec: Spec
    digest: str  # of a dense tensor's whole initial value
    piece: Array | None


class Reading(NamedTuple):
    """It travels as a plain tuple, which is quicker."""

    tick: int
    value: Any


@record
class Advance(Ask[None]):
    decision: Decision | None


@record
class ListVariables(Ask[Answer]):
    decision: Decision | None


@record
class Pull(Ask[Answer]):
    decision: Decision | None
    name: str
    ids: Array | None = None
    create: bool = False


@record
class ListIds(Ask[Answer]):
    decision: Decision | None
    name: str


@record
class PullChanges(Ask[Answer]):
    decision: Decision | None
    name: str
    cursor: Cursor | None


@record
class Push(Ask[None]):
    decision: Decision | None
    name: str
    step: int
    gradient: Gradient


@record
class Stage(Ask[None]):
    decision: Decision | None
    ticket: int  # rises with each attempt at a step
    gradients: dict[str, Gradient]


@record
class Saved:
    spec: Spec
    updates: int
    start: int  # of a dense tensor's piece


@record
class Save(Ask[list[Saved]]):
    decision: Decision | None
    stage: str


@record
class Load(Ask[int]):
    decision: Decision | None
    task: int
    name: str
    number: int


# To the leader.


@record
class Joined:
    serial: int
    decision: Decision


@record
class Join(Ask[Joined]):
    """Enter the quorum. Whatever this rank asked for before is void."""

    timeout: float


@record
class Complete(Ask[None]):
    pass


@record
class Progress(Ask[Decision]):
    pass


@record
class Step(Ask[Decision]):
    serial: int
    tick: int
    stage: Stage
    timeout: float


@record
class Barrier:
    def __str__(self) -> str:
        return "barrier()"


@record
class Checkpoint:
    name: str

    def __str__(self) -> str:
        return f"checkpoint({self.name!r})"


@record
class Restore:
    name: str | None

    def __str__(self) -> str:
        return f"restore({self.name!r})"


Purpose: TypeAlias = Barrier | Checkpoint | Restore


@record
class Verdict:
    decision: Decision
    task: int = 0  # set for the one trainer that is to do the work, and then to `Conclude`
    failure: Failure | None = None  # of that work


@record
class Meet(Ask[Verdict]):
    serial: int
    purpose: Purpose
    timeout: float


@record
class Conclude(Ask[Decision]):
    task: int
    failure: Failure | None = None
    restored_step: int | None = None


@record
class BeginCheckpoint(Ask[str]):
    task: int


@record
class CommitCheckpoint(Ask[None]):
    task: int
    stage: str
    name: str
    step: int
    shards: list[list[Saved]]


@record
class VerifyCheckpoint(Ask[tuple[str, int]]):
    name: str | None


@record
class ListCheckpoints(Ask[list[str]]):
    pass


@record
class Status(Ask[Decision]):
    pass


@record
class AwaitStep(Ask[Decision]):
    timeout: float


@record
class Hold(Ask[Decision]):
    """Put off the next step, for a reader that needs one step from every shard."""

    token: int
    seconds: float


@record
class Release(Ask[None]):
    token: int


@record
class Offer(Ask[None]):
    name: str
    payload: Any
    timeout: float


@record
class Read(Ask[Any]):
    name: str
    rank: int
    timeout: float


@record
class Gather(Ask[dict[int, Any]]):
    payload: Any
    timeout: float
