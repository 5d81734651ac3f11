"""Which ensembles use which models. A model that has called another counts as its user too."""

from collections.abc import Iterable, Mapping


class EnsembleDependencies:
    def __init__(self) -> None:
        self.implied: set[str] = set()  # models that were loaded only because an ensemble uses them
        # Never pruned: an unloaded ensemble's answers may still be in the cache.
        self._users: dict[str, set[str]] = {}

    def add(self, ensemble: str, members: Iterable[str]) -> None:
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

    def unused_without(self, name: str, members_of: Mapping[str, set[str]]) -> list[str]:
        """Return the implied models that nothing would use if `name` were unloaded, at any depth.

        `members_of` has an entry for each loaded model.
        """
        gone = [name]
        while True:
            candidates = set[str]().union(*(members_of.get(model, ()) for model in gone))
            others = set(gone).union(*(members_of[model] for model in members_of.keys() - gone))
            if not (unused := candidates & self.implied - others):
                return gone[1:]
            gone += sorted(unused)
