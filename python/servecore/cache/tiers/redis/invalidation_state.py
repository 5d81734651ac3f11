"""What this host knows of the fleet's invalidations, kept in step with its store.

A name (of a model, a version or a function) gets a new random token whenever any host invalidates
it, and the name ALL stands for every one. The processes that share a store share one board, in
its segment, so that none of them fetches what another has invalidated.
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

ALL = -1
MOST_NAMES = 1024  # with tokens; one more invalidates everything, and starts again

_MOST_PENDING = 256
_MOST_RETIRED = 256
_UNSETTLED = -1
_LOCK_SECONDS = 2
_CLAIM = 0
_FRAME = struct.Struct("<I8s")  # length, checksum

Tokens = dict[int, bytes]


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    """Never changed in place. It holds for the store only while `epoch` is the store's latest."""

    epoch: int = 0
    tokens: Tokens = dataclasses.field(default_factory=dict)
    # Invalidated here and not yet on the server, each with the store's epoch at that time.
    pending: dict[int, int] = dataclasses.field(default_factory=dict)
    retired: tuple[bytes, ...] = ()  # tokens that were replaced, and must never come back


class Board:
    def __init__(self, store: _core.Store, *, offset: int | None) -> None:
        """`offset` is the board's place in a shared store's segment."""
        self._store, self._offset = store, offset
        self._lock = threading.Lock()
        self.state = State()  # may be out of date

    def read(self) -> State:
        """Takes no lock, so the result may be unsettled."""
        if self._offset is not None:
            self.state = self._load() or State(_UNSETTLED)
        return self.state

    def settled(self) -> State:
        if (state := self.read()).epoch == self._store.latest_epoch():
            return state
        with self._locked() as state:
            return state

    def invalidate(self, names: Iterable[int]) -> None:
        """Invalidate here, and remember to tell the server."""
        names = set(names)
        with self._locked() as state:
            pending = state.pending | dict.fromkeys(names, state.epoch)
            if len(pending) > _MOST_PENDING:
                names, pending = {ALL}, {ALL: state.epoch}
            self._apply(dataclasses.replace(state, pending=pending), names)

    def learn(self, basis: State, before: Tokens, after: Tokens) -> set[int]:
        """Take what the server had before and after it was sent the pending names of `basis`.

        Returns the names that other hosts had invalidated.
        """
        with self._locked() as state:
            if state.tokens != basis.tokens:  # another process was quicker, and may know better
                return set()
            known = state.tokens
            changed = {name for name in known | before if known.get(name) != before.get(name)}
            pending = {n: at for n, at in state.pending.items() if basis.pending.get(n) != at}
            # A server that was restored from a snapshot, or from a replica, forgets invalidations.
            if any(token in state.retired for token in before.values()) or (
                ALL not in changed and known.keys() - before.keys()
            ):
                pending[ALL] = state.epoch
            replaced = {*known.values(), *before.values()} - {*after.values(), *state.retired}
            retired = (*state.retired, *replaced)[-_MOST_RETIRED:]
            changed = {ALL} if ALL in changed else changed
            self._apply(State(state.epoch, after, pending, retired), changed)
            return changed

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def _apply(self, state: State, names: set[int]) -> State:
        """Saves first, so that a kill or a stalled store leaves the state unsettled, never lost."""
        if names:
            self._save(dataclasses.replace(state, epoch=_UNSETTLED))
        for name in names:
            self._store.invalidate(None if name == ALL else name)
        return self._save(dataclasses.replace(state, epoch=self._store.latest_epoch()))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[State]:
        with self._lock, self._claimed():
            state = self.state if self._offset is None else self._load()
            if state is None:  # its writer was killed, and may have been adding any name
                state = State(_UNSETTLED, pending={ALL: self._store.latest_epoch()})
            if state.epoch != self._store.latest_epoch():
                state = self._apply(state, {ALL})
            yield state

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        if self._offset is None:
            yield
            return
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            while not self._store.claim(_CLAIM):
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"the shared cache's invalidations were locked for {_LOCK_SECONDS} s: a "
                        "process that is changing them may be stopped"
                    )
                time.sleep(0.001)
            yield
        finally:
            self._store.unclaim(_CLAIM)

    def _save(self, state: State) -> State:
        if self._offset is not None:
            body = _core.encode((state.epoch, state.tokens, state.pending, state.retired))
            framed = _FRAME.pack(len(body), _checksum(body)) + body
            assert len(framed) <= segment.BOARD_BYTES
            os.pwrite(self._store.fileno(), framed, self._offset)
        self.state = state
        return state

    def _load(self) -> State | None:
        """Return None if the board is half written."""
        assert self._offset is not None
        framed = os.pread(self._store.fileno(), segment.BOARD_BYTES, self._offset)
        length, checksum = _FRAME.unpack_from(framed)
        if length == 0:
            return State()
        body = framed[_FRAME.size : _FRAME.size + length]
        return State(*_core.decode(body)) if checksum == _checksum(body) else None


def _checksum(body: bytes) -> bytes:
    return hashlib.blake2b(body, digest_size=8).digest()
