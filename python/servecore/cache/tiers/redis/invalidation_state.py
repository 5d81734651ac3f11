"""This host's view of the fleet's invalidations, kept consistent with its local store.

Whenever any host invalidates a name, the name gets a new random token on the server.

The processes that share a store also share this state, in the store's segment. None of them can
then fetch an entry that another has invalidated.
"""

import contextlib
import dataclasses
import hashlib
import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator

from servecore import _core
from servecore.cache.shared import segment
from servecore.cache.tiers.sealing import ALL, Tokens

MAX_NAMES = 1024  # with more tokens than this, the hash is reset, which invalidates everything

_MAX_PENDING = 256
_MAX_RETIRED = 256
_UNSETTLED = -1  # the epoch of a state whose update has begun but not finished
_LOCK_TIMEOUT_SECONDS = 2
_CLAIM = 0  # the store's claim that serves as the lock between processes
_FRAME = struct.Struct("<I8s")  # length, checksum


@dataclasses.dataclass(frozen=True, slots=True)
class InvalidationState:
    """An immutable snapshot. It is valid only while `epoch` is the store's latest epoch."""

    epoch: int = 0
    tokens: Tokens = dataclasses.field(default_factory=dict)
    # Names invalidated here but not yet on the server, each with the store's epoch at the time.
    pending: dict[int, int] = dataclasses.field(default_factory=dict)
    retired: tuple[bytes, ...] = ()  # replaced tokens; seeing one again means a server rollback


class InvalidationTracker:
    """Holds the `InvalidationState`, and applies each change to both the state and the store."""

    def __init__(self, store: _core.Store, *, offset: int | None) -> None:
        """`offset` is where a shared store's segment holds the state, or None for a private one."""
        self._store, self._offset = store, offset
        self._lock = threading.Lock()
        self.state = InvalidationState()  # may be out of date
        self._unswept: set[int] = set()

    def read(self) -> InvalidationState:
        """Return the latest state without locking. It may be in the middle of an update."""
        if self._offset is not None:
            self.state = self._load() or InvalidationState(_UNSETTLED)
        return self.state

    def settled(self) -> InvalidationState:
        """Return a state that is consistent with the store, repairing it if necessary."""
        if (state := self.read()).epoch == self._store.latest_epoch():
            return state
        with self._locked() as state:
            return state

    def tokens_for(self, names: Iterable[int]) -> Tokens | None:
        """Return the tokens for the disk's entries, or none if the server has not been reached.

        Returns None while an invalidation of one of the names has not been delivered.
        """
        state = self.state
        if state.epoch != self._store.latest_epoch() or state.pending:
            try:
                state = self.settled()
            except TimeoutError:
                return None
        if not state.pending.keys().isdisjoint((ALL, *names)):
            return None
        if ALL not in state.tokens and state.retired:  # the hash is lost, and every entry with it
            return {ALL: _checksum(b"".join(state.retired))}
        return state.tokens

    @contextlib.contextmanager
    def local_change(self) -> Iterator[None]:
        """Let the caller invalidate in the store what the server need not hear of."""
        with self._locked() as state:
            yield
            self._apply(state, set())

    def invalidate(self, names: Iterable[int]) -> None:
        """Invalidate the names in the store, and mark them as pending for the server."""
        names = set(names)
        with self._locked() as state:
            pending = state.pending | dict.fromkeys(names, state.epoch)
            if len(pending) > _MAX_PENDING:
                names, pending = {ALL}, {ALL: state.epoch}
            self._apply(dataclasses.replace(state, pending=pending), names)

    def merge(self, basis: InvalidationState, before: Tokens, after: Tokens) -> None:
        """Apply the result of an exchange that sent the pending names of `basis` to the server.

        `before` and `after` are the server's tokens on either side of that write. The entries that
        other hosts have invalidated become unreachable, and are left for `sweep`.
        """
        with self._locked() as state:
            if state.tokens != basis.tokens:  # another process has merged tokens that may be newer
                return
            known = state.tokens
            changed = {name for name in known | before if known.get(name) != before.get(name)}
            pending = {n: at for n, at in state.pending.items() if basis.pending.get(n) != at}
            # A server restored from a snapshot or a replica may have lost invalidations.
            if any(token in state.retired for token in before.values()) or (
                ALL not in changed and known.keys() - before.keys()
            ):
                pending[ALL] = state.epoch
            replaced = {*known.values(), *before.values()} - {*after.values(), *state.retired}
            retired = (*state.retired, *replaced)[-_MAX_RETIRED:]
            changed = {ALL} if ALL in changed else changed
            self._apply(InvalidationState(state.epoch, after, pending, retired), changed)
            self._unswept |= changed

    def sweep(self) -> None:
        """Free the entries that `merge` made unreachable. This takes long in a large store."""
        while self._unswept:
            name = self._unswept.pop()
            self._store.sweep(None if name == ALL else name)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _apply(self, state: InvalidationState, names: set[int]) -> InvalidationState:
        """Invalidate `names` in the store, and save the state.

        The state is first saved as unsettled. If this process is killed or the store stalls, the
        next process to take the lock sees that, and invalidates everything.
        """
        if names:
            self._save(dataclasses.replace(state, epoch=_UNSETTLED))
        for name in names:
            self._store.invalidate(None if name == ALL else name)
        return self._save(dataclasses.replace(state, epoch=self._store.latest_epoch()))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[InvalidationState]:
        with self._lock, self._claimed():
            state = self.state if self._offset is None else self._load()
            if state is None:  # its writer was killed, and we cannot tell what it was invalidating
                state = InvalidationState(_UNSETTLED, pending={ALL: self._store.latest_epoch()})
            if state.epoch != self._store.latest_epoch():
                state = self._apply(state, {ALL})
            yield state

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        if self._offset is None:
            yield
            return
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        try:
            while not self._store.claim(_CLAIM):
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"the shared cache's invalidations were locked for {_LOCK_TIMEOUT_SECONDS} "
                        "s: a process that is changing them may be stopped"
                    )
                time.sleep(0.001)
            yield
        finally:
            self._store.unclaim(_CLAIM)

    def _save(self, state: InvalidationState) -> InvalidationState:
        if self._offset is not None:
            body = _core.encode((state.epoch, state.tokens, state.pending, state.retired))
            framed = _FRAME.pack(len(body), _checksum(body)) + body
            assert len(framed) <= segment.INVALIDATIONS_BYTES
            os.pwrite(self._store.fileno(), framed, self._offset)
        self.state = state
        return state

    def _load(self) -> InvalidationState | None:
        """Read the state from the segment. Return None if it is only partly written."""
        assert self._offset is not None
        framed = os.pread(self._store.fileno(), segment.INVALIDATIONS_BYTES, self._offset)
        length, checksum = _FRAME.unpack_from(framed)
        if length == 0:
            return InvalidationState()
        body = framed[_FRAME.size : _FRAME.size + length]
        return InvalidationState(*_core.decode(body)) if checksum == _checksum(body) else None


def _checksum(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=8).digest()
