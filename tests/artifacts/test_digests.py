"""A cached digest saves reading a file again, and never hides a change to it."""

import hashlib
import mmap
import os
import subprocess
import types

import pytest

from servecore import timestamps
from servecore.artifacts import cached_digest, digests

SECOND = 10**9


@pytest.fixture
def frozen(monkeypatch):
    """Stop the file system's clock, so that no write changes a stamp. Returns the naps taken."""

    def frozen(*, changed_ns, age_ns):
        def fstat(descriptor):
            status = real_fstat(descriptor)
            times = {"st_ctime_ns": changed_ns, "st_mtime_ns": changed_ns}
            return os.stat_result(status, times)

        real_fstat, naps = os.fstat, []
        clock = types.SimpleNamespace(time_ns=lambda: changed_ns + age_ns, sleep=naps.append)
        monkeypatch.setattr(os, "fstat", fstat)
        monkeypatch.setattr(digests, "time", clock)
        return naps

    return frozen


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("size", "changed_ns", "age_ns", "is_cached", "waits"),
    [
        (4, SECOND + 1, 0, False, False),
        (4, SECOND + 1, SECOND, True, False),
        (4, SECOND, SECOND, False, False),  # a file system that keeps whole seconds
        (4, SECOND, 3 * SECOND, True, False),
        (1 << 20, SECOND + 1, 0, True, True),
        (1 << 20, SECOND, 0, False, False),
    ],
)
def test_a_stamp_is_trusted_only_after_its_tick(
    tmp_path, frozen, size, changed_ns, age_ns, is_cached, waits
):
    path, old, new = tmp_path / "file", b"a" * size, b"b" * size
    naps = frozen(changed_ns=changed_ns, age_ns=age_ns)
    path.write_bytes(old)
    assert cached_digest(path) == sha256(old)
    path.write_bytes(new)
    assert cached_digest(path) == sha256(old if is_cached else new)
    assert naps == [timestamps.TICK_NS / SECOND] * waits


def test_a_rewrite_that_keeps_the_size_and_mtime_is_seen(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(1 << 20))
    before = path.stat()
    cached_digest(path)
    path.write_bytes(new := b"b" * (1 << 20))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_digest(path) == sha256(new)


def test_a_write_through_a_memory_map_is_seen(tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path]).strip() == b"tmpfs":
        pytest.skip("tmpfs does not set a file's times on such a write")
    (path := tmp_path / "file").write_bytes(bytes(1 << 20))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for value in (1, 2):
            mapped[0] = value
            assert cached_digest(path) == sha256(mapped)


def test_a_hole_at_the_start_of_a_file_is_hashed(tmp_path):
    with (path := tmp_path / "file").open("wb") as file:
        file.seek(1 << 20)
        file.write(b"end")
    assert cached_digest(path) == sha256(bytes(1 << 20) + b"end")


def test_a_file_in_proc_is_read_each_time(frozen):
    frozen(changed_ns=SECOND + 1, age_ns=SECOND)
    assert cached_digest("/proc/sys/kernel/random/uuid") != cached_digest(
        "/proc/sys/kernel/random/uuid"
    )
