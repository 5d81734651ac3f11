"""Which client holds which place. The server's lock is held around every method.

A session outlives its connections. Without one it is lost after a tenth of `peer_timeout`, and
forgotten after six times that timeout, until when it can resume with nothing missed or repeated.
"""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from servecore.rpc.context import check_rank
from servecore.rpc.errors import PeerLost, Refused
from servecore.rpc.members import Member, Presence
from servecore.rpc.server.groups import Group
from servecore.rpc.transport.channel import Channel

_LOST_AFTER, _FORGOTTEN_AFTER = 0.1, 6.0


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Hello:
    token: str  # chosen by the client, for its whole life
    attempt: int
    era: str  # the session that it last had
    received: int
    group: str | None
    rank: int
    world_size: int
    takeover: bool

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Hello":
        given = {field.name: fields.get(field.name) for field in dataclasses.fields(cls)}
        try:
            for field in dataclasses.fields(cls):
                if not isinstance(given[field.name], field.type):  # type: ignore[arg-type]
                    raise ValueError(f"its {field.name} is of the wrong type")
            check_rank(given["rank"], given["world_size"])
        except ValueError as error:
            raise Refused(f"its greeting is malformed: {error}") from None
        return cls(**given)  # type: ignore[arg-type]


@dataclasses.dataclass(slots=True, eq=False)
class Session:
    token: str
    member: Member
    group: Group
    channel: Channel = dataclasses.field(init=False)
    era: str = dataclasses.field(default_factory=lambda: os.urandom(12).hex())
    attempt: int = -1
    route: bytes | None = None  # its connection
    cut_at: float = 0.0
    running: int = 0  # requests that are not yet answered
    is_present: bool = False
    has_ended: bool = False


class Roster:
    def __init__(
        self,
        *,
        peer_timeout: float,
        max_clients: int,
        on_presence: Callable[[Member, Presence], None],
        probe: Callable[[Session], None],
        dismiss: Callable[[Session, str], None],
    ) -> None:
        self.sessions: dict[str, Session] = {}
        self.by_id: dict[int, Session] = {}
        self._groups: dict[str | tuple[str], Group] = {}
        self._fenced: dict[str, str] = {}  # token: why
        self._ids, self._incarnations = itertools.count(), itertools.count()
        self._peer_timeout, self._max_clients = peer_timeout, max_clients
        self._on_presence, self._probe, self._dismiss = on_presence, probe, dismiss

    def lookup(self, group: object, rank: object) -> int | None:
        found = self._groups.get(group) if isinstance(group, str) else None
        return found.ids.get(rank) if found and isinstance(rank, int) else None

    def find(self, hello: Hello, key: str | None) -> Session | None:
        """Return the session that a greeting resumes, if any."""
        if why := self._fenced.get(hello.token):
            raise Refused(why)
        if (session := self.sessions.get(hello.token)) and session.member.key != key:
            raise Refused("its session belongs to another key")
        return session

    def seat(self, hello: Hello, key: str | None) -> Session:
        name = (hello.token,) if hello.group is None else hello.group
        group = self._groups.get(name) or Group(hello.group or "", hello.world_size)
        self._make_way(group, hello)
        if max(len(self.sessions), len(self._groups) - 1) >= self._max_clients:
            raise Refused(f"it has its max_clients of {self._max_clients} already")
        self._groups[name] = group
        group.admit(hello.rank, hello.world_size)
        if hello.rank not in group.ids:
            group.ids[hello.rank] = next(self._ids)
        member = Member(
            id=group.ids[hello.rank],
            group=hello.group,
            rank=hello.rank,
            world_size=hello.world_size,
            key=key,
            incarnation=next(self._incarnations),
        )
        session = self.sessions[hello.token] = Session(hello.token, member, group)
        self.by_id[member.id] = session
        return session

    def _make_way(self, group: Group, hello: Hello) -> None:
        resized = group.size != hello.world_size
        ids = group.ids.values() if resized else [group.ids.get(hello.rank, -1)]
        holders = [self.by_id[id] for id in ids if id in self.by_id]
        for holder in holders:
            self._probe(holder)  # it may have died a moment ago
            if holder.route and resized:
                raise Refused(
                    f"group {group.name!r} has world_size {group.size}, not {hello.world_size}"
                )
            if holder.route and not hello.takeover:
                raise Refused(
                    f"{holder.member} is taken by a live client. Pass takeover=True to replace it."
                )
        for holder in holders:
            self.fence(holder, f"another client has taken over {holder.member}")

    def fence(self, session: Session, why: str) -> None:
        """End a session, and refuse its client from now on."""
        self._fenced[session.token] = why
        if len(self._fenced) > 4 * self._max_clients:
            del self._fenced[next(iter(self._fenced))]
        self.end(session, Presence.LOST, why)

    def end(self, session: Session, presence: Presence, refusal: str = "") -> None:
        self._dismiss(session, refusal)
        session.has_ended = True
        del self.sessions[session.token], self.by_id[session.member.id]
        self.mark(session, presence)
        for item in list(session.channel.open.values()):
            session.channel.fail(item, PeerLost(f"{session.member} has gone"))
        session.group.emptied = time.monotonic()
        if session.member.group is None:
            del self._groups[session.token,]
        elif session.group.is_finished:
            del self._groups[session.member.group]

    def mark(self, session: Session, presence: Presence) -> None:
        if session.is_present != (presence is Presence.JOINED):
            session.is_present = presence is Presence.JOINED
            self._on_presence(session.member, presence)
            session.group.update(session.member.rank, presence)

    def tick(self, now: float) -> None:
        kept_since = now - _FORGOTTEN_AFTER * self._peer_timeout
        for session in [session for session in self.sessions.values() if not session.route]:
            if session.cut_at < kept_since:
                self.end(session, Presence.LOST)
            elif now - session.cut_at > _LOST_AFTER * self._peer_timeout:
                self.mark(session, Presence.LOST)
        for name, group in list(self._groups.items()):
            is_idle = not group.present and group.emptied < kept_since
            if is_idle and self.by_id.keys().isdisjoint(group.ids.values()):
                del self._groups[name]
