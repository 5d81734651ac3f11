"""The coordinator's checkpoints: numbered folders, each of which appears atomically.

    7/weights.safetensors       by name; a dtype outside _NATIVE_DTYPES is stored as raw bytes
    7/state.json                format, round, model, tensors, clients, counts, history
    7/servecore-manifest.json

Every later release must be able to open them. Changing what a field means needs a new FORMAT, and a
reader for the old one.
"""

import contextlib
import dataclasses
import fcntl
import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore import artifacts
from servecore.artifacts.versions import StrPath
from servecore.errors import InvalidRequest
from servecore.extras import require
from servecore.fl.coordinator.model import Model
from servecore.fl.records import Round

FORMAT = 1

_WEIGHTS, _STATE, _LOCK = "weights.safetensors", "state.json", ".lock"
_NATIVE_DTYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# The folders in use, by pid and path. A POSIX lock does not exclude its own process, and closing
# any descriptor of the file releases it, so a second user in this process must be refused here.
_owners: dict[tuple[int, Path], "CheckpointFolder"] = {}
_log = logging.getLogger("servecore.fl")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    round: int  # the next round to run
    model: Model
    clients: dict[str, Any]
    counts: dict[str, int]
    history: list[Round]


class CheckpointFolder:
    """A folder of checkpoints, locked against other coordinators until `close`."""

    def __init__(self, folder: StrPath, keep: int) -> None:
        self._folder, self._keep = Path(folder).absolute(), keep
        self._safetensors = require("safetensors.numpy", extra="rpc")
        self._folder.mkdir(parents=True, exist_ok=True)
        in_use = InvalidRequest(f"another coordinator is using {self._folder}")
        owner_key = os.getpid(), self._folder.resolve()
        if _owners.setdefault(owner_key, self) is not self:
            raise in_use
        with contextlib.ExitStack() as stack:
            stack.callback(_owners.pop, owner_key)
            lock = stack.enter_context(open(self._folder / _LOCK, "ab"))
            try:
                # Not flock: a forked client would hold that past the coordinator's death.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise in_use from None
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def save(self, checkpoint: Checkpoint) -> None:
        fields = {
            "format": FORMAT,
            "round": checkpoint.round,
            "model": checkpoint.model.token,
            "tensors": _describe(checkpoint.model),
            "clients": checkpoint.clients,
            "counts": checkpoint.counts,
            "history": [_fields_of(entry) for entry in checkpoint.history],
        }
        with artifacts.staging(self._folder) as stage:
            (folder := stage / "checkpoint").mkdir()
            arrays = {name: _stored(array) for name, array in checkpoint.model.arrays.items()}
            artifacts.save_arrays(arrays, folder / _WEIGHTS)
            (folder / _STATE).write_text(json.dumps(fields) + "\n", encoding="ascii")
            artifacts.write_manifest(folder)
            with artifacts.locked(self._folder):
                artifacts.commit(folder, self._folder)
                artifacts.prune(self._folder, self._keep, stage)

    def load(self, like: Model) -> Checkpoint | None:
        """Return the newest intact checkpoint, with its weights in the structure of `like`.

        Returns None if the folder has no checkpoints, and raises if all of them are damaged.
        """
        errors = []
        for number in reversed(artifacts.version_numbers(self._folder)):
            folder = self._folder / str(number)
            try:
                if not artifacts.verify(folder):
                    raise artifacts.CorruptArtifact(f"{folder} has no manifest")
            except artifacts.CorruptArtifact as error:
                errors.append(error)
                continue
            for earlier in errors:
                _log.warning("resuming from the older checkpoint %s: %s", folder, earlier)
            return self._read(folder, like)
        if errors:
            raise artifacts.CorruptArtifact(f"no checkpoint is intact: {errors[0]}")
        return None

    def _read(self, folder: Path, like: Model) -> Checkpoint:
        if not (folder / _STATE).is_file() or not (folder / _WEIGHTS).is_file():
            raise InvalidRequest(f"{folder} is not a checkpoint of a federated coordinator")
        fields = json.loads((folder / _STATE).read_bytes())
        if fields.get("format") != FORMAT:
            raise InvalidRequest(
                f"{folder} has format {fields.get('format')}, and this servecore reads format "
                f"{FORMAT}. Upgrade servecore."
            )
        saved, given = fields["tensors"], _describe(like)
        for name in saved | given:
            if saved.get(name) != given.get(name):
                raise InvalidRequest(
                    f"{folder} is of another model: {name!r} is {saved.get(name, 'absent')} there, "
                    f"and {given.get(name, 'absent')} in the weights given"
                )
        stored = self._safetensors.load_file(folder / _WEIGHTS)
        arrays = {
            name: stored[name].reshape(-1).view(array.dtype).reshape(array.shape).copy()
            for name, array in like.arrays.items()
        }
        return Checkpoint(
            round=fields["round"],
            model=Model(arrays, like.build, fields["model"]),
            clients=fields["clients"],
            counts=fields["counts"],
            history=[_entry_of(entry) for entry in fields["history"]],
        )


def _describe(model: Model) -> dict[str, Any]:
    return {
        name: {"dtype": array.dtype.name, "shape": list(array.shape)}
        for name, array in model.arrays.items()
    }


def _stored(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype.name in _NATIVE_DTYPES else array.reshape(-1).view(np.uint8)


def _fields_of(entry: Round) -> dict[str, Any]:
    return {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}


def _entry_of(fields: dict[str, Any]) -> Round:
    return dataclasses.replace(Round(**fields), participants=tuple(fields["participants"]))
