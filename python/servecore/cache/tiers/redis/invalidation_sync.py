"""Exchanges invalidations with the server, which keeps all the tokens in one Redis hash.

The hash is a single key, so the server evicts all of it or none of it. A host that finds the hash
missing creates it with a new token for ALL, which makes every earlier value unreadable. A new token
is sent at most once, and is used only after the server has stored it.
"""

import math
import os
import re
import threading
import time
from typing import Any

import redis

from servecore import _core
from servecore.cache.tiers.redis.invalidation_state import (
    ALL,
    MAX_NAMES,
    InvalidationState,
    InvalidationTracker,
    Tokens,
)
from servecore.cache.tiers.redis.node import Command
from servecore.cache.tiers.redis.servers import Servers

_TOKEN_BYTES = 16
# Every write to the hash gives this field a new random value, so most polls read only this field.
_CHANGE_MARKER = b"changed"
_FIELD = re.compile(rb"-1|[0-9]{1,10}")
_MAX_ROUNDS = 5  # enough to delete a corrupt hash, create a new one, read it and confirm it


class InvalidationSync:
    def __init__(
        self, store: _core.Store, tracker: InvalidationTracker, servers: Servers, name: bytes
    ) -> None:
        self._store, self._tracker, self._servers, self._name = store, tracker, servers, name
        self._lock = threading.Lock()
        self._last_seen: tuple[Any, Tokens] | None = None
        self.synced_at = -math.inf  # every invalidation sent before this time has been applied

    def sync(self) -> None:
        """Send this host's pending invalidations and apply those of other hosts, if possible."""
        with self._lock:
            for _ in range(_MAX_ROUNDS):
                started, state = time.monotonic(), self._tracker.settled()
                if not state.pending and self._is_unchanged(state):
                    self.synced_at = started
                    return
                if not self._exchange(state):
                    return

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _is_unchanged(self, state: InvalidationState) -> bool:
        if self._last_seen is None or self._last_seen[1] != state.tokens:
            return False
        return self._servers.run([(b"HGET", self._name, _CHANGE_MARKER)]) == [self._last_seen[0]]

    def _exchange(self, state: InvalidationState) -> bool:
        """Send what is pending and read the hash, once. Return whether another round could help."""
        read: Command = (b"HGETALL", self._name)
        if state.pending:
            results = self._servers.transact([read, *self._writes(state), read])
        else:  # a full server refuses even a transaction that only reads
            (reply,) = self._servers.run([read])
            results = reply if isinstance(reply, Exception) else [reply]
        if isinstance(results, Exception):
            # A full server still accepts DEL, and losing the hash invalidates every host's entries.
            is_full = isinstance(results, redis.OutOfMemoryError)
            return (is_full or str(results).startswith("WRONGTYPE")) and self._delete_hash()
        (_, before), (marker, after) = _parse(results[0]), _parse(results[-1])
        if before is None or after is None:
            return self._delete_hash()
        for name in self._tracker.merge(state, before, after):
            self._store.sweep(None if name == ALL else name)
        self._last_seen = (marker, after) if marker and ALL in after else None
        return self._last_seen is not None or self._create_hash()

    def _writes(self, state: InvalidationState) -> list[Command]:
        names = [ALL] if ALL in state.pending else state.pending
        fields = [part for name in names for part in (b"%d" % name, _token())]
        write = (b"HSET", self._name, *fields, _CHANGE_MARKER, _token())
        return [(b"DEL", self._name), write] if ALL in names else [write]

    def _create_hash(self) -> bool:
        create = (b"HSETNX", self._name, b"%d" % ALL, _token())
        marker = (b"HSET", self._name, _CHANGE_MARKER, _token())
        return not isinstance(self._servers.transact([create, marker]), Exception)

    def _delete_hash(self) -> bool:
        return self._servers.run([(b"DEL", self._name)]) == [1]


def _token() -> bytes:
    return os.urandom(_TOKEN_BYTES)


def _parse(flat: list[bytes]) -> tuple[bytes | None, Tokens | None]:
    """Return the change marker, and the tokens or else None if they are corrupt or too many."""
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    marker = fields.pop(_CHANGE_MARKER, None)
    is_valid = len(fields) <= MAX_NAMES and all(
        _FIELD.fullmatch(field) and int(field) < 2**32 and len(token) == _TOKEN_BYTES
        for field, token in fields.items()
    )
    return marker, {int(field): token for field, token in fields.items()} if is_valid else None
