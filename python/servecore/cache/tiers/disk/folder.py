"""A disk tier's folder: its files, its owner and its secret.

    servecore-cache.json      the format's version, and the secret for hashing requests
    servecore-cache.sqlite    the entries, with SQLite's -wal and -shm files while it is open
    servecore-cache.damaged   the last database that was found damaged, until its room is needed

Every format keeps the first file's name and its "format" field, so that an older release can
refuse a newer folder.
"""

import contextlib
import hashlib
import json
import os
import stat
from pathlib import Path

from servecore.cache.tiers.disk.locks import LOCK_SECONDS, WriterLock
from servecore.errors import InvalidConfig

FORMAT = 1

_STEM = "servecore-cache."


class Damaged(Exception):
    """The folder's files are not as they were written."""


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.database, self.damaged = self._file("sqlite"), self._file("damaged")
        self.wal, self.shm = self._file("sqlite-wal"), self._file("sqlite-shm")
        self._header = self._file("json")
        self.lock = WriterLock(self.path, self.wal)

    def check(self) -> None:
        """Refuse a folder that is not ours to use, and make one that is private to its owner."""
        try:
            names, found = os.listdir(self.path), self.path.stat()
        except FileNotFoundError:
            return
        except NotADirectoryError:
            raise InvalidConfig(
                f"a disk cache needs a folder, and {self.path} is not one"
            ) from None
        except OSError:
            return  # opening the database will report it
        others = sorted(n for n in names if not n.startswith(_STEM) and n != "lost+found")
        is_ours = self.database.name in names
        with contextlib.suppress(OSError, Damaged):
            is_ours |= bool(self.read_secret())  # it refuses a newer format
        if others and not is_ours:
            raise InvalidConfig(
                f"{self.path} is not a disk cache: it holds {others[0]!r}. Name a new or empty "
                f"folder, such as {self.path / 'servecore'}."
            )
        if found.st_uid != os.geteuid():
            raise InvalidConfig(
                f"a disk cache's folder must belong to this user, and {self.path} belongs to user "
                f"{found.st_uid}. Name a new folder inside it, or change its owner."
            )
        if found.st_mode & 0o077:
            with contextlib.suppress(OSError):  # a read-only file system may still be read
                self.path.chmod(stat.S_IMODE(found.st_mode) & ~0o077)

    def read_secret(self) -> bytes:
        try:
            header = json.loads(self._header.read_bytes())
            self.refuse_newer(header["format"])
            secret = bytes.fromhex(header["secret"])
            if header == _header_for(secret):
                return secret
        except InvalidConfig:
            raise
        except (ValueError, TypeError, KeyError):
            pass
        raise Damaged(f"{self._header.name} cannot be read")

    def refuse_newer(self, version: int) -> None:
        if version > FORMAT:
            raise InvalidConfig(
                f"the disk cache in {self.path} has format {version}, and this release of "
                f"servecore reads up to format {FORMAT}. Upgrade servecore, or name another folder."
            )

    def secret_or(self, offered: bytes) -> bytes:
        """Like `ensure_secret`. If the disk is failing, opening the database will report that."""
        try:
            return self.ensure_secret(offered, LOCK_SECONDS)
        except OSError:
            return offered

    def ensure_secret(self, offered: bytes, timeout: float) -> bytes:
        """Return the folder's secret. If it has none, make the folder, with the one offered."""
        with contextlib.suppress(FileNotFoundError, Damaged):
            return self.read_secret()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.check()
        with self.lock.held(timeout, urgent=True):
            with contextlib.suppress(FileNotFoundError, Damaged):
                return self.read_secret()
            draft = self._file("json.new")
            with open(draft, "w", opener=private_opener) as file:
                json.dump(_header_for(offered), file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._header)
        return offered

    def database_id(self) -> tuple[int, int] | None:
        """Return what identifies the file that is now the database, or None if there is none."""
        try:
            found = self.database.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_dev, found.st_ino

    def set_aside(self) -> None:
        """Make way for a new database. Requires: the lock."""
        with contextlib.suppress(FileNotFoundError):
            self.database.replace(self.damaged)
        self.wal.unlink(missing_ok=True)
        self.shm.unlink(missing_ok=True)

    def used_bytes(self) -> int:
        return sum(map(size_of, (self._header, self.database, self.wal, self.shm, self.damaged)))

    def _file(self, suffix: str) -> Path:
        return self.path / f"{_STEM}{suffix}"


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def private_opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _header_for(secret: bytes) -> dict[str, object]:
    checksum = hashlib.blake2b(secret, digest_size=8).hexdigest()
    return {"format": FORMAT, "secret": secret.hex(), "checksum": checksum}
