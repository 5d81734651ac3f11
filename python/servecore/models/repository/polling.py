"""Watches a repository, and asks for a load when a model's files have changed and settled."""

import dataclasses
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from servecore import artifacts
from servecore.models.files import FileStamp, Snapshot, snapshot
from servecore.models.lifecycle.supervisor import Supervisor

log = logging.getLogger("servecore")

# We cannot see who writes a file. After this many loads in a row during which the folder was
# written to, we take it to be the model itself.
_MOST_DISTURBED_LOADS = 3


def model_names(root: Path) -> list[str]:
    """Raises OSError if the repository cannot be read."""
    with os.scandir(root) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not e.name.startswith("."))


@dataclasses.dataclass(slots=True)
class _Watched:
    seen: Snapshot | None = None  # at the last poll; None if the folder was not there
    tried: Snapshot | None = None  # by the last load, whether or not it succeeded
    load: Future[None] | None = None
    loading: bool = False  # until the load's effect on the folder has been noted
    disturbed: int = 0  # loads in a row during which the folder was written to
    written: frozenset[FileStamp] = frozenset()  # during the last of those


class Poller:
    def __init__(
        self,
        root: Path,
        seconds: float,
        load: Callable[[str, Snapshot, Callable[[Snapshot], None]], Future[None]],
        models: Supervisor,
    ) -> None:
        self._root, self._seconds, self._load, self._models = root, seconds, load, models
        self._watched: dict[str, _Watched] = {}
        self._unreadable: set[Path] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="servecore-poll", daemon=True)

    def start(self, names: list[str]) -> list[Future[None]]:
        """Load these models as they are now, and begin to poll."""
        for name in names:
            if files := self._snapshot(name):
                self._try(name, self._watched.setdefault(name, _Watched(seen=files)), files)
        loads = [watched.load for watched in self._watched.values() if watched.load]
        self._thread.start()
        return loads

    def retry(self, name: str) -> None:
        """Have the next poll load this model, even if its files have not changed."""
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
                    log.exception("polling %s failed", self._root)

    def _poll(self) -> None:
        try:
            names = model_names(self._root)
        except OSError as error:
            self._report(self._root, error)
            # A load may have failed only because of this, so it gets another try.
            for watched in self._watched.values():
                if watched.load and (not watched.load.done() or watched.load.exception()):
                    watched.tried = None
            return
        self._unreadable.discard(self._root)
        serving = self._models.live_states(strict=True)
        for name in (self._watched.keys() | serving.keys()) - set(names):
            if name in self._watched and self._watched[name].seen is None:
                del self._watched[name]
                self._models.unload(name)
            else:  # it may be in the middle of being replaced
                self._watched.setdefault(name, _Watched()).seen = None
        for name in names:
            if files := self._snapshot(name):
                self._consider(name, files, set(serving.get(name, ())))

    def _consider(self, name: str, files: Snapshot, served: set[int]) -> None:
        watched = self._watched.setdefault(name, _Watched())
        before, watched.seen = watched.seen or Snapshot((), (), {}), files
        if watched.loading or files == watched.tried:
            return
        changing = {v for v, stamps in files.versions.items() if before.versions.get(v) != stamps}
        published = {v for v in changing if _matches_manifest(self._root / name / str(v))}
        changing -= published
        # A publisher writes the config whole, along with its version.
        if files.shared != before.shared or (files.config != before.config and not published):
            return
        # A served version that is being rewritten, or has just gone, may be back. Others can wait.
        gone = set() if published else before.versions.keys() - files.versions.keys()
        if served & (changing | gone):
            return
        settled = files.only(files.versions.keys() - changing)
        if settled != watched.tried and (settled.versions or files == before):
            self._try(name, watched, settled)

    def _try(self, name: str, watched: _Watched, files: Snapshot) -> None:
        watched.tried = files
        watched.load = self._load(name, files, partial(setattr, watched, "tried"))
        watched.loading = True
        watched.load.add_done_callback(lambda _: self._note_writes(name, watched))

    def _note_writes(self, name: str, watched: _Watched) -> None:
        """Stop a model that writes into its own folder from setting off one load after another."""
        try:
            if (tried := watched.tried) is None:
                return
            on_disk = snapshot(self._root / name)
            now = on_disk.only(tried.versions)
            written = frozenset(now.stamps()) - set(tried.stamps())
            left_out = set(on_disk.stamps()) - set(now.stamps())
            if not written and watched.written & left_out:
                return  # this load passed over the version in question, which had not settled
            watched.written = written
            watched.disturbed = watched.disturbed + 1 if written else 0
            if watched.disturbed == _MOST_DISTURBED_LOADS:
                watched.tried = dataclasses.replace(now, versions=tried.versions | now.versions)
                watched.disturbed = 0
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
        folder = self._root / name
        try:
            files = snapshot(folder)
        except OSError as error:
            self._report(folder, error)
            return None
        self._unreadable.discard(folder)
        return files

    def _report(self, folder: Path, error: OSError) -> None:
        if folder not in self._unreadable:
            self._unreadable.add(folder)
            log.error("cannot read %s, so what is loaded stays as it is: %s", folder, error)


def _matches_manifest(folder: Path) -> bool:
    try:
        return artifacts.verify(folder)
    except (artifacts.CorruptArtifact, OSError):
        return False
