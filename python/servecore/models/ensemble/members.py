"""Which ensembles use which models, and what their loads may ask of the repository."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from servecore.models.ensemble.ensemble import Route


class LoadMembers(Protocol):
    def __call__(self, names: Iterable[str], *, refresh: bool) -> None: ...


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Members:
    route: Route
    load: LoadMembers
    on_loaded: Callable[[str], None]
    implied: set[str] = dataclasses.field(default_factory=set)  # loaded only for an ensemble
    # Never pruned: an unloaded ensemble's answers may still be in the cache.
    _users: dict[str, set[str]] = dataclasses.field(default_factory=dict)

    def note(self, ensemble: str, members: Iterable[str]) -> None:
        for member in members:
            self._users.setdefault(member, set()).add(ensemble)

    def users_of(self, name: str) -> set[str]:
        """Return the ensembles that have used a model, at any depth."""
        found, pending = set[str](), [name]
        while pending:
            new = self._users.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    def spared_by(self, name: str, uses: Mapping[str, set[str]]) -> list[str]:
        """Return the members that nothing needs once this model has gone, at any depth.

        `uses` has the members of each model that is loaded.
        """
        gone = [name]
        while True:
            ours = set[str]().union(*(uses.get(model, ()) for model in gone))
            others = set(gone).union(*(uses[model] for model in uses.keys() - gone))
            if not (spare := ours & self.implied - others):
                return gone[1:]
            gone += sorted(spare)
