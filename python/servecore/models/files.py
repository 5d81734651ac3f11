"""Lists a model's files, detects changes to them, and digests their contents."""

import dataclasses
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from servecore import artifacts
from servecore.artifacts import CONFIG_NAME


class FileStamp(NamedTuple):
    """What `stat` says about a file. A different stamp means that the file may have changed."""

    path: str  # relative to the model's folder
    size: int
    inode: int
    modified_ns: int
    changed_ns: int


Stamps = tuple[FileStamp, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Snapshot:
    """The stamps of a model's files at one moment. Compare two snapshots to detect a change."""

    config: Stamps
    shared: Stamps  # files outside the version folders, which belong to every version
    versions: dict[int, Stamps]

    def only(self, versions: Iterable[int]) -> "Snapshot":
        """Return this snapshot without any version that is not in `versions`."""
        kept = {version: self.versions[version] for version in versions if version in self.versions}
        return dataclasses.replace(self, versions=kept)

    def first_difference(self, other: "Snapshot") -> str | None:
        """Return the path of a file that differs between the two snapshots, or None."""
        differing = set(self.stamps()) ^ set(other.stamps())
        return min(differing).path if differing else None

    def stamps(self) -> Iterator[FileStamp]:
        for stamps in (self.config, self.shared, *self.versions.values()):
            yield from stamps


def snapshot(folder: Path) -> Snapshot:
    """Stamp the files in a model's folder. Raises OSError if the folder cannot be read."""
    numbers = artifacts.version_numbers(folder)
    shared = [
        name
        for name in sorted(os.listdir(folder))
        if name != CONFIG_NAME
        and not ((name.isdigit() or name.startswith(".")) and (folder / name).is_dir())
    ]
    return Snapshot(
        config=tuple(walk(folder, CONFIG_NAME)),
        shared=tuple(stamp for name in shared for stamp in walk(folder, name)),
        versions={number: tuple(walk(folder, str(number))) for number in numbers},
    )


def walk(
    folder: Path, path: str, ancestors: tuple[tuple[int, int], ...] = ()
) -> Iterator[FileStamp]:
    """Stamp the files at or below `path`. Follows symlinks, as a backend would, but not cycles."""
    full = os.path.join(folder, path)
    try:
        status = os.stat(full)
        children = sorted(os.listdir(full)) if stat.S_ISDIR(status.st_mode) else []
    except FileNotFoundError:  # a dangling symlink, or a file removed since it was listed
        return
    file_id = status.st_dev, status.st_ino
    if stat.S_ISREG(status.st_mode):
        yield FileStamp(path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    elif file_id not in ancestors and os.path.basename(path) != "__pycache__":
        for name in children:
            yield from walk(folder, f"{path}/{name}", (*ancestors, file_id))


class Contents:
    """Digests the files of a snapshot, and can later tell whether those files have changed."""

    def __init__(self, folder: Path, files: Snapshot) -> None:
        self._folder, self._files = folder, files
        self._digests: dict[FileStamp, str] = {}

    def digest(self, version: int) -> str:
        """Return a digest of the names and bytes of one version's files and the shared files."""
        combined = hashlib.sha256()
        for stamp in self._stamps_of(version):
            if stamp not in self._digests:
                self._digests[stamp] = artifacts.cached_digest(self._folder / stamp.path)
            combined.update(os.fsencode(f"{stamp.path}\0{self._digests[stamp]}\0"))
        return combined.hexdigest()

    def size(self, version: int) -> int:
        return sum(stamp.size for stamp in self._stamps_of(version))

    def changed_file(self) -> str | None:
        """Return a file that was written, added or removed since the snapshot, or None."""
        now = snapshot(self._folder).only(self._files.versions)
        return self._files.first_difference(now) or self.altered_file()

    def altered_file(self) -> str | None:
        """Return a file that was digested and is now missing or has different bytes, or None.

        Unlike `changed_file`, this allows new files, and rewrites that leave the same bytes.
        """
        for stamp, digest in self._digests.items():
            path = self._folder / stamp.path
            if not path.is_file() or artifacts.cached_digest(path) != digest:
                return stamp.path
        return None

    def _stamps_of(self, version: int) -> Stamps:
        return self._files.shared + self._files.versions[version]


def confined(folder: Path, relative: str) -> Path:
    """Return `folder / relative`. Raises ValueError if that resolves to outside `folder`."""
    path = folder / relative
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{relative!r} is outside the model's folder")
    return path
