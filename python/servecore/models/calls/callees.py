"""Which models each version has called, and what those names stand for now.

A caller's key has the identity of every model that it is known to call, at any depth. An answer is
stored only if all that its execution called is in its key. So whoever makes the same key, in any
process, is serving the same weights for all that the answer depends on.
"""

import os
from collections.abc import Hashable

from servecore.cache import Cache
from servecore.cache.cache import epoch_of
from servecore.errors import Error
from servecore.models.ensemble.dependencies import EnsembleDependencies
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime.dispatcher import Route
from servecore.models.runtime.resolved_members import NO_MEMBERS, Callee, ResolvedMembers
from servecore.models.runtime.servable import Servable


class Callees:
    def __init__(self, route: Route, cache: Cache | None, users: EnsembleDependencies) -> None:
        self._route, self._cache, self._users = route, cache, users
        self.are_known = False  # whether any model has made a call
        self._token = os.urandom(16)

    def find(self, name: str, version: int | None) -> tuple[Callee, ResolvedMembers]:
        """Return what a call would run on now, and its members if that is an ensemble."""
        loaded = self._route(name, version)
        members = model.resolve_members() if (model := loaded.model) else NO_MEMBERS
        versions = (loaded, *members.versions)
        return Callee(name, version, versions, tuple(map(self._identity_of, versions))), members

    def learn(self, caller: Servable, callee: Callee) -> None:
        if (target := (callee.name, callee.version)) not in caller.callees:
            # First, so that a reload of the callee invalidates every key that has it.
            self._users.add(caller.name, [callee.name])
            self.are_known = caller.uses_others = True
            caller.callees.add(target)

    def add_to(self, members: ResolvedMembers, model: Servable) -> ResolvedMembers:
        """Return `members`, with all that they and their model are known to call."""
        if not self.are_known:
            return members
        found: dict[tuple[str, int | None], Callee] = {}
        pending = [model, *[loaded.model for loaded in members.versions]]
        while pending:
            if (caller := pending.pop()) is None:  # finalised, so the request will not be cached
                continue
            for target in caller.callees.copy() - found.keys():
                try:
                    found[target] = callee = self.find(*target)[0]
                except Error:  # it is no longer served, and is learned again if it comes back
                    caller.callees.discard(target)
                else:
                    pending += [loaded.model for loaded in callee.versions]
        return (
            ResolvedMembers(members.steps, frozenset(found.values()), members.labels)
            if found
            else members
        )

    def _identity_of(self, loaded: LoadedVersion) -> Hashable:
        """If the identity is not complete, a reload may change the weights and not the identity.

        That reload invalidates the callee, but may be in a process that does not know its callers.
        So their keys have the callee's epoch.
        """
        identity, model = (loaded.version, loaded.fingerprint), loaded.model
        if self._cache is None or (model and model.context.is_identified):
            return identity
        return *identity, epoch_of(self._cache, loaded.name, loaded.version, self._token)
