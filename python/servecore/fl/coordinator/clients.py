"""Who may take part, which process holds each id, and who is there. The board's lock guards it."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

from servecore.fl import checks, messages
from servecore.fl.messages import Facts, Orders
from servecore.fl.records import Action
from servecore.rpc import Busy, Member, Refused
from servecore.rpc import checks as numeric
from servecore.rpc.transport.keys import PublicKeys, StrPath, public_keys

Expected: TypeAlias = int | Iterable[str] | Mapping[str, StrPath]


@dataclasses.dataclass(slots=True, eq=False)
class Seat:
    client_id: str
    key: str | None = None
    facts: Facts = dataclasses.field(default_factory=dict)
    holder: str | None = None  # the RPC group of the process that last had it
    is_due: bool = True  # it has not connected yet, and is still worth waiting for
    has_reported: bool = False  # for the round whose strategies are next to be sent
    orders: Orders | None = None
    waiter: Future[Orders | None] | None = None
    accepted: tuple[str, str] = ("", "")  # the ticket and serial of its last good update

    @property
    def is_finished(self) -> bool:
        return self.orders is not None and self.orders.action == Action.FINISH.value


class Seats:
    def __init__(self, clients: Expected, has_keys: bool, allowed: PublicKeys | None) -> None:
        self.by_id: dict[str, Seat] = {}
        self.present: dict[str | None, Member] = {}  # by group
        self.allowed = None if allowed is None else public_keys(allowed)
        self._has_fixed_keys = isinstance(clients, Mapping)
        if isinstance(clients, numbers.Number | str) or not isinstance(clients, Iterable):
            self.count = numeric.integer("clients, unless it lists their ids,", clients)
        else:
            ids = [checks.client_id(each) for each in clients]
            if not ids or len(set(ids)) < len(ids):
                raise ValueError("clients must list at least one id, and each only once")
            self.count, self.by_id = len(ids), {each: Seat(each) for each in ids}
        self._is_listed = bool(self.by_id)
        self.expects_strangers = not self._is_listed
        if isinstance(clients, Mapping):
            if not has_keys or allowed is not None:
                raise ValueError("clients that map ids to public keys need keys=, and no allowed=")
            self._bind(clients)

    def _bind(self, keys: Mapping[str, StrPath]) -> None:
        self.allowed = []
        for client_id, given in keys.items():
            found = public_keys(given)
            if len(found) != 1 or found[0] in self.allowed:
                raise ValueError(f"client {client_id!r} must have one public key, of its own")
            self.by_id[client_id].key = found[0]
            self.allowed += found

    def is_present(self, seat: Seat) -> bool:
        is_current = self.by_id[seat.client_id] is seat  # a round may still list one that is not
        return is_current and seat.holder is not None and seat.holder in self.present

    def active(self) -> list[Seat]:
        """Return, by id, those that are connected and have not been told to finish."""
        seats = (self.by_id[client_id] for client_id in sorted(self.by_id))
        return [seat for seat in seats if self.is_present(seat) and not seat.is_finished]

    def is_anyone_due(self) -> bool:
        has_room = self.expects_strangers and len(self.by_id) < self.count
        return has_room or any(seat.is_due for seat in self.by_id.values())

    def give_up_on_the_absent(self) -> None:
        self.expects_strangers = False
        for seat in self.by_id.values():
            seat.is_due = False

    def admit(self, member: Member) -> Seat:
        """Return a member's seat. Raises Refused, or Busy while another process holds it."""
        try:
            client_id = messages.id_in(member.group)
        except ValueError:
            raise Refused("this is a federated coordinator. Connect with fl.Client.") from None
        seat = self.by_id.get(client_id)
        if seat and seat.key not in (None, member.key):
            raise Refused(f"the id {client_id!r} is bound to another key")
        if seat and seat.holder == member.group:
            return seat
        if not seat and len(self.by_id) >= self.count:
            raise Refused(f"{client_id!r} is not one of the coordinator's {self.count} clients")
        for other in self.by_id.values() if member.key else ():
            if other.key == member.key and other is not seat:
                raise Refused(f"this key is bound to the id {other.client_id!r}")
        if (seat and self.is_present(seat)) or member.group not in self.present:
            raise Busy(f"the id {client_id!r} is in use by a live client")
        if seat and seat.holder is None:  # its first holder, for whom orders may be waiting
            seat.key, seat.holder, seat.is_due = member.key, member.group, False
            return seat
        if seat and seat.waiter:  # or a last holder that comes back would wait on it for ever
            seat.waiter.set_result(None)
        facts = seat.facts if seat else {}
        self.by_id[client_id] = Seat(client_id, member.key, facts, member.group, is_due=False)
        return self.by_id[client_id]

    def save(self) -> dict[str, Any]:
        active = set(self.active())
        return {
            client_id: {"key": seat.key, "report": seat.facts, "due": seat.is_due or seat in active}
            for client_id, seat in self.by_id.items()
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """The ids and keys that the coordinator is given now outrank those that were saved."""
        for client_id, fields in saved.items():
            if client_id not in self.by_id and self._is_listed:
                continue
            seat = self.by_id.setdefault(client_id, Seat(client_id))
            seat.facts, seat.is_due = checks.facts(fields["report"]), fields["due"]
            if not self._has_fixed_keys and fields["key"] in (self.allowed or ()):
                seat.key = fields["key"]
