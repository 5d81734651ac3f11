"""The digests of files and folders."""

import hashlib
import os
import stat
import time

from servecore.cache.fingerprint.snapshot import Snapshot

# A file's times move in ticks, so a second write within one tick may leave them as they were.
_TICK_NS = 25_000_000
_COARSE_TICK_NS = 2_000_000_000  # on file systems that keep whole seconds


def digest_path(path: str, snapshot: Snapshot) -> bytes:
    """Digest a file's bytes, or the names and contents of all that is in a folder."""
    now = time.time_ns()
    mode = os.stat(path).st_mode
    changed_at = (snapshot.probe(_status, path) or (now,))[0]
    if abs(now - changed_at) < (_TICK_NS if changed_at % 10**9 else _COARSE_TICK_NS):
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
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev
