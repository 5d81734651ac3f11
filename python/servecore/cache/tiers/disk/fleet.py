"""What a disk keeps of the fleet behind it, so that a restart forgets none of its invalidations.

The disk's values carry the digest of the fleet's tokens, as those in Redis do. So they honour what
was invalidated while no process ran. The tokens last seen are saved, for a process that cannot
reach Redis. So are this host's removals that Redis has not taken, for the next process to resend.
"""

import contextlib
import json
import threading
from typing import TYPE_CHECKING

from servecore.cache.tiers.disk.budget import durable_transaction
from servecore.cache.tiers.disk.folder import Damaged
from servecore.cache.tiers.disk.schema import random_id
from servecore.cache.tiers.disk.storage import Storage
from servecore.cache.tiers.sealing import NO_TOKENS_DIGEST, Scope, Tokens, tokens_digest

if TYPE_CHECKING:
    from servecore.cache.tiers.redis.tier import RedisTier, Removal


class Fleet:
    """Without `redis`, this process only reads the saved tokens. Its methods raise `DiskError`."""

    def __init__(self, storage: Storage, redis: "RedisTier | None") -> None:
        self._storage, self._redis = storage, redis
        self.has_tokens = redis is not None  # otherwise every digest is NO_TOKENS_DIGEST
        self._saved: Tokens = {}
        self._offered: Tokens = {}
        self._rows: dict[int, Removal] = {}  # those of `undelivered` that this process sends
        self._lock = threading.Lock()

    def digest(self, scope: Scope) -> bytes | None:
        """Return None if the scope's tokens are about to change. Check the key's validity after."""
        tokens = self._redis.tracker.tokens_for(scope) if self._redis else {}
        if tokens is None:
            return None
        tokens = tokens or self._saved  # Redis has not been reached yet
        return tokens_digest(tokens, scope) if tokens else NO_TOKENS_DIGEST

    def local_change(self) -> contextlib.AbstractContextManager[None]:
        return self._redis.tracker.local_change() if self._redis else contextlib.nullcontext()

    def load_tokens(self) -> None:
        with self._storage.reading() as database:
            rows = database.read("SELECT tokens FROM state")
            try:
                saved = {
                    int(n): bytes.fromhex(token) for n, token in json.loads(rows[0][0]).items()
                }
            except (AttributeError, IndexError, TypeError, ValueError):
                raise Damaged("its record of the fleet's invalidations cannot be read") from None
        self._saved, self.has_tokens = saved, bool(saved or self._redis)

    def resend(self) -> None:
        if self._redis:
            with self._storage.reading() as database:
                rows = database.read(
                    "SELECT id, CAST(name AS INTEGER), is_deletion FROM undelivered"
                )
            self._rows = {row: (name or 0, bool(is_deletion)) for row, name, is_deletion in rows}
            self._redis.resend(set(self._rows.values()))

    def save(self) -> None:
        """Bring the saved tokens and removals up to date, durably."""
        if not self._redis:
            return
        with self._lock:
            tokens, pending = self._redis.tracker.tokens_for(()), self._redis.undelivered()
            # Tokens are saved only when ours change, since another process may have saved newer.
            if tokens == self._saved or (tokens == self._offered and self._saved):
                self._offered, tokens = tokens or {}, None
            delivered = [(row,) for row, removal in self._rows.items() if removal not in pending]
            added = {random_id(): removal for removal in pending - set(self._rows.values())}
            if not (tokens or delivered or added):
                return
            with (
                self._storage.writing(urgent=True) as db,
                durable_transaction(db, self._storage.budget),
            ):
                if tokens:
                    text = json.dumps({name: token.hex() for name, token in tokens.items()})
                    db.execute("UPDATE state SET tokens = ?", (text,))
                db.executemany("DELETE FROM undelivered WHERE id = ?", delivered)
                rows = [(row, *removal) for row, removal in added.items()]
                db.executemany("INSERT INTO undelivered VALUES (?, ?, ?)", rows)
            self._offered = tokens or self._offered
            self._rows = {row: each for row, each in self._rows.items() if each in pending} | added

    def after_fork(self) -> None:
        self._lock = threading.Lock()
