"""Polls a repository's folder, and loads or unloads models as their files change.

A file has settled once two consecutive polls find it unchanged. Only settled files are loaded, so
that a model is not read while it is being copied. The exception is a version that matches its
manifest, which is known to be complete.
"""

import dataclasses
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from servecore import artifacts
from servecore.errors import InvalidConfig
from servecore.models.files import FileStamp, Snapshot, snapshot
from servecore.models.lifecycle.supervisor import Supervisor
from servecore.models.repository.roots import Roots, folder_of, listed, model_names

log = logging.getLogger("servecore")

# Polling cannot tell who wrote a file. If a model's folder is written to during this many
# consecutive loads, the writer is assumed to be the model itself.
_MAX_LOADS_WITH_WRITES = 3


@dataclasses.dataclass(slots=True)
class _WatchedModel:
    seen: Snapshot | None = None  # the files at the last poll; None if the folder was missing
    tried: Snapshot | None = None  # the files of the last load, whether or not it succeeded
    load: Future[None] | None = None
    loading: bool = False  # True until the last load has ended and been checked for writes
    loads_with_writes: int = 0  # consecutive loads during which the folder was written to
    written: frozenset[FileStamp] = frozenset()  # the files written during the last load


class Poller:
    """Polls `roots` every `seconds`, on a thread of its own.

    `load(name, files, on_rewritten)` starts a load of the files in a snapshot. If agents work in
    place, the load calls `on_rewritten` with the resulting snapshot, so that their writes do not
    trigger another load.
    """

    def __init__(
        self,
        roots: Roots,
        seconds: float,
        load: Callable[[str, Snapshot, Callable[[Snapshot], None]], Future[None]],
        models: Supervisor,
    ) -> None:
        self._roots, self._seconds, self._load, self._models = roots, seconds, load, models
        self._watched: dict[str, _WatchedModel] = {}
        self._unreadable: set[str] = set()  # models' names, and "" for the roots
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="servecore-poll", daemon=True)

    def start(self, names: list[str]) -> list[Future[None]]:
        """Load these models without waiting for their files to settle, and start polling."""
        for name in names:
            if files := self._snapshot(name):
                self._start_load(
                    name, self._watched.setdefault(name, _WatchedModel(seen=files)), files
                )
        loads = [watched.load for watched in self._watched.values() if watched.load]
        self._thread.start()
        return loads

    def retry(self, name: str) -> None:
        """Make the next poll load this model, even if its files have not changed."""
        if watched := self._watched.get(name):
            watched.tried = None

    def stop(self) -> None:
        self._stopping.set()

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopping.wait(self._seconds):
            try:
                self._poll()
            except Exception:
                if not self._stopping.is_set():
                    log.exception("polling %s failed", listed(self._roots))

    def _poll(self) -> None:
        try:
            names = model_names(*self._roots)
        except OSError as error:
            self._log_unreadable("", error)
            # A load may have failed only because the repository is unreadable, so retry it later.
            for watched in self._watched.values():
                if watched.load and (not watched.load.done() or watched.load.exception()):
                    watched.tried = None
            return
        self._unreadable.discard("")
        serving = self._models.live_states(strict=True)
        for name in (self._watched.keys() | serving.keys()) - set(names):
            if name in self._watched and self._watched[name].seen is None:
                del self._watched[name]
                self._models.unload(name)
            else:  # Wait for one more poll, since the folder may be about to be replaced.
                self._watched.setdefault(name, _WatchedModel()).seen = None
        for name in names:
            if files := self._snapshot(name):
                self._load_if_settled(name, files, set(serving.get(name, ())))

    def _load_if_settled(self, name: str, files: Snapshot, served: set[int]) -> None:
        watched = self._watched.setdefault(name, _WatchedModel())
        before, watched.seen = watched.seen or Snapshot((), (), {}), files
        if watched.loading or files == watched.tried:
            return
        changing = {v for v, stamps in files.versions.items() if before.versions.get(v) != stamps}
        published = {v for v in changing if _matches_manifest(self._roots, name, v)}
        changing -= published
        # Wait for shared files and the config to settle. A config that changes along with a
        # published version need not wait, since a publisher replaces it atomically.
        if files.shared != before.shared or (files.config != before.config and not published):
            return
        # Wait for a served version that is changing or has just vanished, since loading now would
        # retire it. Any other version that is changing is left out of this load.
        gone = set() if published else before.versions.keys() - files.versions.keys()
        if served & (changing | gone):
            return
        settled = files.only(files.versions.keys() - changing)
        if settled != watched.tried and (settled.versions or files == before):
            self._start_load(name, watched, settled)

    def _start_load(self, name: str, watched: _WatchedModel, files: Snapshot) -> None:
        watched.tried = files
        watched.load = self._load(name, files, partial(setattr, watched, "tried"))
        watched.loading = True
        watched.load.add_done_callback(lambda _: self._check_for_writes(name, watched))

    def _check_for_writes(self, name: str, watched: _WatchedModel) -> None:
        """After a load, detect a model that writes into its own folder and so reloads for ever."""
        try:
            if (tried := watched.tried) is None:
                return
            on_disk = _snapshot_of(self._roots, name)
            now = on_disk.only(tried.versions)
            written = frozenset(now.stamps()) - set(tried.stamps())
            left_out = set(on_disk.stamps()) - set(now.stamps())
            if not written and watched.written & left_out:
                return  # The written version had not settled and was not loaded, so keep the count.
            watched.written = written
            watched.loads_with_writes = watched.loads_with_writes + 1 if written else 0
            if watched.loads_with_writes == _MAX_LOADS_WITH_WRITES:
                watched.tried = dataclasses.replace(now, versions=tried.versions | now.versions)
                watched.loads_with_writes = 0
                log.error(
                    "model %r seems to write %s as it loads, so it is not loaded again until its "
                    "files next change. A model must not write into its own folder",
                    name,
                    min(written).path,
                )
        except OSError:
            pass  # the next poll reports it
        finally:
            watched.loading = False

    def _snapshot(self, name: str) -> Snapshot | None:
        try:
            files = _snapshot_of(self._roots, name)
        except OSError as error:
            self._log_unreadable(name, error)
            return None
        self._unreadable.discard(name)
        return files

    def _log_unreadable(self, name: str, error: OSError) -> None:
        if name not in self._unreadable:
            self._unreadable.add(name)
            what = f"model {name!r}" if name else listed(self._roots)
            log.error("cannot read %s, so what is loaded stays as it is: %s", what, error)


def _snapshot_of(roots: Roots, name: str) -> Snapshot:
    try:
        return snapshot(folder_of(roots, name))
    except InvalidConfig as error:
        # It is in several roots. Once this stand-in has settled, a load fails and reports that.
        return Snapshot((), (FileStamp(str(error), 0, 0, 0, 0),), {})


def _matches_manifest(roots: Roots, name: str, version: int) -> bool:
    try:
        return artifacts.verify(folder_of(roots, name) / str(version))
    except (artifacts.CorruptArtifact, InvalidConfig, OSError):
        return False
