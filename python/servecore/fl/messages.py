"""The requests that a client makes, and their replies. Each is safe to repeat.

A client's id travels in the name of its RPC group, after a random word that tells its process from
any other. So the coordinator knows who is there from the connection's own heartbeat, which needs
no Python code to run, and even after a restart finds the clients that are busy training.
"""

import os
from typing import Any

from servecore.fl import checks
from servecore.rpc.typed import TypedRequest as Ask
from servecore.rpc.typed import record

Facts = dict[str, Any]  # the fields of a report

DISMISSAL = "finish"  # the one message that is pushed, so that it reaches a busy client


def new_group(client_id: str) -> str:
    return f"{os.urandom(16).hex()} {client_id}"


def id_in(group: str | None) -> str:
    return checks.client_id((group or "").partition(" ")[2])


@record
class Stamp:
    """Says which strategy a client was last given."""

    ticket: str  # new for each sending, even of a round that is repeated after a restart
    round: int
    model: str  # new whenever the weights change, and kept in checkpoints
    facts: Facts  # the report that was answered, for a repeat of the round to select on


@record
class Orders:
    stamp: Stamp
    action: str
    config: dict[str, Any]
    weights: Any


@record
class CheckIn(Ask[int]):
    facts: Facts
    round: int | None
    last: Stamp | None


@record
class Await(Ask[Orders | None]):
    """Asks for a strategy other than the last. The reply is None if a newer request took over."""

    facts: Facts | None  # a report that has had no answer
    last: Stamp | None


@record
class Submit(Ask[tuple[str, str] | None]):
    """The reply is the reason and message of a refusal, or None."""

    serial: str  # the same in a retry, and not in a duplicate
    last: Stamp | None
    arrays: dict[str, Any]
    examples: int
    metrics: dict[str, Any]
