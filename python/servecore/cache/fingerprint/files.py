"""The digests of files and folders."""

import hashlib
import os
import stat
import time

from servecore.cache.fingerprint.snapshot import Snapshot
from servecore.timestamps import is_recent, stamp_of


def digest_path(path: str, snapshot: Snapshot) -> bytes:
    """Digest a file's bytes, or the names and contents of all that is in a folder."""
    now = time.time_ns()
    mode = os.stat(path).st_mode
    changed_at = (snapshot.probe(_status, path) or (now,))[0]
    if is_recent(changed_at, now):
        snapshot.expired = True
    if stat.S_ISREG(mode):
        with open(path, "rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(b"file")).digest()
    if not stat.S_ISDIR(mode):
        raise ValueError(f"cannot fingerprint {path}: it is not a file or a folder")
    digest = hashlib.sha256(b"folder")
    for name in sorted(os.listdir(path)):
        if name != "__pycache__":
            digest.update(os.fsencode(name) + b"\0")
            digest.update(digest_path(os.path.join(path, name), snapshot))
    return digest.digest()


def _status(path: str) -> tuple[int, ...] | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None
