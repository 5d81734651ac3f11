"""A model's files: which there are, whether they have changed, and a digest of what they hold."""

import dataclasses
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from servecore import artifacts
from servecore.artifacts import CONFIG_NAME

# Timestamps may be this coarse, so a file written so lately could change again and keep its stamp.
_TIMESTAMP_SLACK_NS = 2_000_000_000


class FileStamp(NamedTuple):
    path: str  # from the model's folder
    size: int
    inode: int
    modified_ns: int
    changed_ns: int


Stamps = tuple[FileStamp, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Snapshot:
    """Equal snapshots of a folder mean that nothing in it was written, added or removed."""

    config: Stamps
    shared: Stamps  # whatever is outside the version folders
    versions: dict[int, Stamps]

    def only(self, versions: Iterable[int]) -> "Snapshot":
        kept = {version: self.versions[version] for version in versions if version in self.versions}
        return dataclasses.replace(self, versions=kept)

    def first_difference(self, other: "Snapshot") -> str | None:
        """Return the path of a file that is not the same in both."""
        differing = set(self.stamps()) ^ set(other.stamps())
        return min(differing).path if differing else None

    def stamps(self) -> Iterator[FileStamp]:
        for stamps in (self.config, self.shared, *self.versions.values()):
            yield from stamps


def snapshot(folder: Path) -> Snapshot:
    """Raises OSError if the folder cannot be read."""
    numbers = artifacts.version_numbers(folder)
    shared = [
        name
        for name in sorted(os.listdir(folder))
        if name != CONFIG_NAME
        and not ((name.isdigit() or name.startswith(".")) and (folder / name).is_dir())
    ]
    return Snapshot(
        config=tuple(_walk(folder, CONFIG_NAME)),
        shared=tuple(stamp for name in shared for stamp in _walk(folder, name)),
        versions={number: tuple(_walk(folder, str(number))) for number in numbers},
    )


def _walk(folder: Path, path: str, above: tuple[tuple[int, int], ...] = ()) -> Iterator[FileStamp]:
    """Follows links, as a backend would, but not around a loop."""
    full = os.path.join(folder, path)
    try:
        found = os.stat(full)
        inside = sorted(os.listdir(full)) if stat.S_ISDIR(found.st_mode) else []
    except FileNotFoundError:  # a dangling link, or removed since it was listed
        return
    place = found.st_dev, found.st_ino
    if stat.S_ISREG(found.st_mode):
        yield FileStamp(path, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)
    elif place not in above and os.path.basename(path) != "__pycache__":
        for name in inside:
            yield from _walk(folder, f"{path}/{name}", (*above, place))


class Contents:
    """The digests of some versions' files, and the means to tell that they still hold."""

    def __init__(self, folder: Path, files: Snapshot) -> None:
        self._folder, self._files = folder, files
        self._taken_ns = time.time_ns()
        self._digests: dict[FileStamp, str] = {}

    def digest(self, version: int) -> str:
        """Covers the names and bytes of the version's files and of the shared ones."""
        combined = hashlib.sha256()
        for stamp in (*self._files.shared, *self._files.versions[version]):
            if stamp not in self._digests:
                self._digests[stamp] = artifacts.file_digest(self._folder / stamp.path)
            combined.update(os.fsencode(f"{stamp.path}\0{self._digests[stamp]}\0"))
        return combined.hexdigest()

    def changed_file(self) -> str | None:
        """Return a file that was written, added or removed since the snapshot."""
        now = snapshot(self._folder).only(self._files.versions)
        return self._files.first_difference(now) or self._altered_file(now)

    def altered_file(self) -> str | None:
        """Return a digested file that is gone or has other bytes."""
        return self._altered_file(snapshot(self._folder))

    def _altered_file(self, now: Snapshot) -> str | None:
        present = set(now.stamps())
        for stamp, digest in self._digests.items():
            if stamp in present and stamp.changed_ns < self._taken_ns - _TIMESTAMP_SLACK_NS:
                continue
            path = self._folder / stamp.path
            if not path.is_file() or artifacts.file_digest(path) != digest:
                return stamp.path
        return None


def confined(folder: Path, relative: str) -> Path:
    """Return a path that a config names. Raises ValueError if it leads out of the folder."""
    path = folder / relative
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{relative!r} is outside the model's folder")
    return path
