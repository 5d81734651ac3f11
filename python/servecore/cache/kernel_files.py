"""Keeps compiled kernels in the user's cache folder. Whatever goes wrong there is only a miss.

A file is named by its key, and holds the SHA-256 of the key and the cubin, and then the cubin.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_DIGEST_BYTES, _MAX_BYTES = 32, 16 << 20


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """Return the cubin, unless it is damaged or another user could have written it."""
    try:
        with open(_path(key), "rb", opener=_open_without_blocking) as file:
            found = os.fstat(file.fileno())
            is_private = found.st_uid == os.geteuid() and not found.st_mode & 0o022
            content = file.read(_MAX_BYTES) if is_private and stat.S_ISREG(found.st_mode) else b""
    except (OSError, RuntimeError):  # the second if there is no home folder
        return None
    cubin = content[_DIGEST_BYTES:]
    return cubin if content[:_DIGEST_BYTES] == _digest(key, cubin) else None


def write(key: str, cubin: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, cubin) + cubin)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _path(key: str) -> Path:
    caches = Path(os.getenv("XDG_CACHE_HOME", ""))
    return (caches if caches.is_absolute() else Path.home() / ".cache") / "servecore-kernels" / key


def _digest(key: str, cubin: bytes) -> bytes:
    return hashlib.sha256(key.encode() + cubin).digest()


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
