"""Exchanges invalidations with the server, which keeps all the tokens in one Redis hash.

The hash is a single key, so the server evicts all of it or none of it. A host that finds the hash
missing creates it with a new token for ALL, which makes every earlier value unreadable. A new token
is sent at most once, and is used only after the server has stored it.

A busy server under an `allkeys-` policy evicts even keys that are in constant use, because its LRU
clock counts seconds. So the hash has backups in the same slot. Every change to the hash replaces
them in the same transaction, so all the copies that exist are equal, and any one can restore the
rest. A host's own tokens cannot do that: they may lack another host's latest invalidation.
"""

import math
import os
import re
import threading
import time
from typing import Any

import redis

from servecore.cache.tiers.redis.invalidation_state import (
    MAX_NAMES,
    InvalidationState,
    InvalidationTracker,
)
from servecore.cache.tiers.redis.node import Command
from servecore.cache.tiers.redis.servers import Servers
from servecore.cache.tiers.sealing import ALL, Tokens

_TOKEN_BYTES = 16
# Every write to the hash gives this field a new random value, so most polls read only this field.
_CHANGE_MARKER = b"changed"
_FIELD = re.compile(rb"-1|[0-9]{1,10}")
_BACKUPS = 7
_MAX_ROUNDS = 5  # enough to delete a corrupt hash, create a new one, read it and confirm it


class InvalidationSync:
    def __init__(self, tracker: InvalidationTracker, servers: Servers, name: bytes) -> None:
        self._tracker, self._servers, self._name = tracker, servers, name
        self._backups = [b"%b:{%b}:%d" % (name, name, n) for n in range(_BACKUPS)]
        self._can_copy: bool | None = None  # COPY needs Redis 6.2, and an ACL may forbid it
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

    def restore_copies(self) -> None:
        """Mark the hash and its backups as used, and restore those that were evicted."""
        touch = (b"TOUCH", self._name, *self._backups)
        if self._can_copy and self._servers.run([touch]) != [_BACKUPS + 1]:
            self._servers.run([*self._restore(), *self._back_up()])

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _is_unchanged(self, state: InvalidationState) -> bool:
        if self._last_seen is None or self._last_seen[1] != state.tokens:
            return False
        self.restore_copies()
        return self._servers.run([(b"HGET", self._name, _CHANGE_MARKER)]) == [self._last_seen[0]]

    def _exchange(self, state: InvalidationState) -> bool:
        """Send what is pending and read the hash, once. Return whether another round could help."""
        if self._can_copy is None:
            self._can_copy = self._servers.allows((b"COPY", self._name, self._backups[0]))
        read: Command = (b"HGETALL", self._name)
        if state.pending:
            results = self._change([read, *self._writes(state), read])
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
        if not state.pending and ALL not in after and self._create_hash():
            return True  # it may have been restored from a backup, so nothing is dropped yet
        self._tracker.merge(state, before, after)
        self._last_seen = (marker, after) if marker and ALL in after else None
        return self._last_seen is not None or self._create_hash()

    def _writes(self, state: InvalidationState) -> list[Command]:
        names = [ALL] if ALL in state.pending else state.pending
        fields = [part for name in names for part in (b"%d" % name, _token())]
        write = (b"HSET", self._name, *fields, _CHANGE_MARKER, _token())
        return [(b"DEL", self._name), write] if ALL in names else [write]

    def _change(self, commands: list[Command]) -> list[Any] | Exception:
        """Restore the hash if need be, run the commands and replace the backups, atomically."""
        first, last = self._restore(), [(b"DEL", *self._backups), *self._back_up()]
        results = self._servers.transact([*first, *commands, *last])
        return results if isinstance(results, Exception) else results[len(first) : -len(last)]

    def _restore(self) -> list[Command]:
        """COPY does nothing if its source is missing, or if its destination exists."""
        return [(b"COPY", backup, self._name) for backup in self._backups if self._can_copy]

    def _back_up(self) -> list[Command]:
        return [(b"COPY", self._name, backup) for backup in self._backups if self._can_copy]

    def _create_hash(self) -> bool:
        create = (b"HSETNX", self._name, b"%d" % ALL, _token())
        marker = (b"HSET", self._name, _CHANGE_MARKER, _token())
        return not isinstance(self._change([create, marker]), Exception)

    def _delete_hash(self) -> bool:
        (deleted,) = self._servers.run([(b"DEL", self._name, *self._backups)])
        return type(deleted) is int and deleted > 0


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
