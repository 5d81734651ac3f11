"""The folder that holds all of a job's checkpoints. Every shard must see the same folder.

    FOLDER/NAME/NUMBER/

A checkpoint is written in a staging folder, given a manifest, and renamed into place. Its number is
higher than any other in FOLDER, so the highest number is the latest checkpoint. When a name is
reused, the old checkpoint is removed only after the new one is in place.
"""

import contextlib
import os
import threading
from pathlib import Path

from servecore import artifacts
from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.checkpoint import files
from servecore.ps.errors import BadCheckpoint
from servecore.rpc import Member

_CONTENTS = "checkpoint"


class CheckpointFolder:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._path = None if folder is None else Path(folder).absolute()
        self._lock = threading.Lock()
        self._staging = contextlib.ExitStack()

    @property
    def _folder(self) -> Path:
        if self._path is None:
            raise InvalidRequest("a shard has no folder for checkpoints. Give it checkpoints=.")
        return self._path

    def begin(self) -> str:
        """Create a staging folder, removing any unfinished one, and return its name."""
        with self._lock:
            self._staging.close()
            stage = self._staging.enter_context(artifacts.staging(self._folder))
            (stage / _CONTENTS).mkdir()
            return stage.name

    def abandon(self) -> None:
        """Remove the staging folder, if there is one."""
        with self._lock:
            self._staging.close()

    def staged_path(self, stage: str) -> Path:
        """Return where to write the files of the checkpoint that the leader has begun."""
        if not self._folder.is_dir() or stage not in os.listdir(self._folder):
            raise InvalidRequest(f"{self._folder} is not the folder that shard 0 has. Share one.")
        return self._folder / stage / _CONTENTS

    def commit(self, ask: m.CommitCheckpoint) -> None:
        with self._lock:
            contents, name_folder = self.staged_path(ask.stage), self._name_folder(ask.name)
            files.save_index(contents, ask.step, ask.shards)
            artifacts.write_manifest(contents)
            with artifacts.locked(self._folder):
                number = max(self._latest_numbers().values(), default=0) + 1
                name_folder.mkdir(exist_ok=True)
                contents.rename(name_folder / str(number))
                for folder in (name_folder, self._folder):
                    artifacts.sync(folder)
                artifacts.prune(name_folder, 1, contents.parent)
            self._staging.close()

    def list_names(self, _: Member, ask: m.ListCheckpoints) -> list[str]:
        numbers = self._latest_numbers()
        return sorted(numbers, key=numbers.__getitem__)

    def verify(self, _: Member, ask: m.VerifyCheckpoint) -> tuple[str, int]:
        numbers = self._latest_numbers()
        name = max(numbers, key=numbers.__getitem__, default=None) if ask.name is None else ask.name
        if name is None or name not in numbers:
            which = "" if name is None else f" {name!r}"
            raise BadCheckpoint(f"there is no checkpoint{which} in {self._folder}")
        try:
            if not artifacts.verify(self.path_of(name, numbers[name])):
                raise artifacts.CorruptArtifact("its manifest is missing")
        except artifacts.CorruptArtifact as error:
            raise BadCheckpoint(f"cannot restore the checkpoint {name!r}: {error}") from None
        return name, numbers[name]

    def path_of(self, name: str, number: int) -> Path:
        return self._name_folder(name) / f"{number:d}"

    def _name_folder(self, name: str) -> Path:
        artifacts.check_name(name)
        if (folder := self._folder / name).is_symlink():
            raise InvalidRequest(f"{folder} is a link, and checkpoints stay inside their folder")
        return folder

    def _latest_numbers(self) -> dict[str, int]:
        """Return the highest number under each name."""
        folders = self._folder.iterdir() if self._folder.exists() else ()
        return {
            folder.name: numbers[-1]
            for folder in folders
            if folder.is_dir() and not folder.name.startswith(".") and os.access(folder, os.R_OK)
            if (numbers := artifacts.version_numbers(folder))
        }
