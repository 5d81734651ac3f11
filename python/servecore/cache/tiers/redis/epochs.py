"""Exchanges invalidations with the server, which keeps all their tokens in one hash.

Being one key, the hash is evicted whole or not at all. Whoever finds it gone gives ALL a new
token, so nothing that was written before can be read again. A token is sent once, and used only
after the server has it.
"""

import math
import os
import re
import threading
import time
from typing import Any

import redis

from servecore import _core
from servecore.cache.tiers.redis.invalidation_state import ALL, MOST_NAMES, Board, State, Tokens
from servecore.cache.tiers.redis.node import Command
from servecore.cache.tiers.redis.servers import Servers

_TOKEN_BYTES = 16
_CHANGED = b"changed"  # a field that every write replaces, so that most polls need read no more
_FIELD = re.compile(rb"-1|[0-9]{1,10}")
_ROUNDS = 5  # enough to drop a spoilt hash, make another, read it and confirm it


class Epochs:
    def __init__(self, store: _core.Store, board: Board, servers: Servers, name: bytes) -> None:
        self._store, self._board, self._servers, self._name = store, board, servers, name
        self._lock = threading.Lock()
        self._last_seen: tuple[Any, Tokens] | None = None
        self.synced_at = -math.inf  # the board was right about the server at this time, or later

    def sync(self) -> None:
        """Deliver what is pending, and apply what other hosts have done, if the server is there."""
        with self._lock:
            for _ in range(_ROUNDS):
                started, state = time.monotonic(), self._board.settled()
                if not state.pending and self._is_unchanged(state):
                    self.synced_at = started
                    return
                if not self._exchange(state):
                    return

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _is_unchanged(self, state: State) -> bool:
        if self._last_seen is None or self._last_seen[1] != state.tokens:
            return False
        return self._servers.run([(b"HGET", self._name, _CHANGED)]) == [self._last_seen[0]]

    def _exchange(self, state: State) -> bool:
        """Return whether it is worth going on."""
        read: Command = (b"HGETALL", self._name)
        if state.pending:
            results = self._servers.transact([read, *self._writes(state), read])
        else:  # a full server refuses even a transaction that only reads
            (reply,) = self._servers.run([read])
            results = reply if isinstance(reply, Exception) else [reply]
        if isinstance(results, Exception):
            # A full server still deletes, which tells the other hosts to forget everything.
            is_full = isinstance(results, redis.OutOfMemoryError)
            return (is_full or str(results).startswith("WRONGTYPE")) and self._drop()
        (_, before), (mark, after) = _parse(results[0]), _parse(results[-1])
        if before is None or after is None:
            return self._drop()
        if self._board.learn(state, before, after):
            self._store.sweep(None)
        self._last_seen = (mark, after) if mark and ALL in after else None
        return self._last_seen is not None or self._create()

    def _writes(self, state: State) -> list[Command]:
        names = [ALL] if ALL in state.pending else state.pending
        fields = [part for name in names for part in (b"%d" % name, _token())]
        write = (b"HSET", self._name, *fields, _CHANGED, _token())
        return [(b"DEL", self._name), write] if ALL in names else [write]

    def _create(self) -> bool:
        create = (b"HSETNX", self._name, b"%d" % ALL, _token())
        mark = (b"HSET", self._name, _CHANGED, _token())
        return not isinstance(self._servers.transact([create, mark]), Exception)

    def _drop(self) -> bool:
        return self._servers.run([(b"DEL", self._name)]) == [1]


def _token() -> bytes:
    return os.urandom(_TOKEN_BYTES)


def _parse(flat: list[bytes]) -> tuple[bytes | None, Tokens | None]:
    """Return the mark of the last change, and the tokens unless they are spoilt or too many."""
    fields = dict(zip(flat[::2], flat[1::2], strict=True))
    mark = fields.pop(_CHANGED, None)
    is_sound = len(fields) <= MOST_NAMES and all(
        _FIELD.fullmatch(field) and int(field) < 2**32 and len(token) == _TOKEN_BYTES
        for field, token in fields.items()
    )
    return mark, {int(field): token for field, token in fields.items()} if is_sound else None
