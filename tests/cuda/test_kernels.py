"""The kernels' source, run on the CPU. This checks arithmetic, and proves nothing about a GPU.

A run also fails if a kernel makes a misaligned access, or touches any byte that it was not given.
"""

import ctypes
import itertools
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xxhash
from xxh3_secret import DEFAULT_SECRET

from servecore import _core

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
LEAF = 16384
READ, WRITE = 1, 2


NOISE = np.frombuffer(random.Random(0).randbytes(2 << 20), np.uint8)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    # Unoptimised, so that each access in the source is made, at the width that it has there.
    command = ["g++", "-std=c++17", "-O0", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path]
    command += ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
    command += [f"-I{HERE.parents[1] / 'csrc'}", HERE / "kernels_on_cpu.cc"]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(path))


class Device:
    """Fake device memory, filled with random bytes. A kernel may touch only allocated ranges."""

    def __init__(self, library):
        self._library = library
        self._memory = NOISE.copy()
        self._permissions = np.zeros_like(NOISE)
        self._used = 0

    def allocate(self, size, permission, misalignment=0):
        start = self._used + 4096
        start += -(self._memory.ctypes.data + start) % 16 + misalignment
        self._used = start + size
        assert self._used + 4096 < len(self._memory)
        self._permissions[start : self._used] = permission
        return self._memory[start : self._used]

    def run(self, kernel, *arguments, backwards=False):
        """Return the number of faults, or -1 for a deadlock."""
        self._call("prepare", self._memory, len(self._memory), self._permissions, backwards)
        return self._call(f"run_{kernel}", *arguments)

    def _call(self, name, *arguments):
        words = [address(item) if isinstance(item, np.ndarray) else item for item in arguments]
        return getattr(self._library, name)(*map(ctypes.c_uint64, words))


def address(array):
    return array.ctypes.data


def xxh3(leaf, secret):
    return xxhash.xxh3_128_intdigest(leaf)


def split(row):
    """Cut a row into leaves. The last leaf also takes the remainder."""
    return np.split(row, range(LEAF, len(row) - LEAF + 1, LEAF))


@pytest.fixture
def check_hash(library):
    def check_hash(row_bytes, rows=1, *, shift=0, secret=DEFAULT_SECRET, oracle=xxh3, **order):
        device = Device(library)
        data = device.allocate(rows * row_bytes, READ, shift)
        leaves = [leaf for row in data.reshape(rows, -1) for leaf in split(row)]
        digests = device.allocate(16 * len(leaves), WRITE)
        arguments = data, row_bytes, rows, np.frombuffer(secret, np.uint64), digests
        faults = device.run("hash_leaves", -(-len(leaves) // 8), *arguments, **order)
        found = [int.from_bytes(digest, "little") for digest in digests.reshape(-1, 16)]
        expected = [oracle(leaf.tobytes(), secret) for leaf in leaves]
        assert (faults, found) == (0, expected), (row_bytes, rows, shift)

    return check_hash


@pytest.fixture
def check_copy(library):
    def check_copy(cases, **order):
        device = Device(library)
        pairs = [
            (device.allocate(size, WRITE, to), device.allocate(size, READ, source))
            for size, to, source in cases
        ]
        table = device.allocate(24 * len(pairs), READ)
        fields = [
            field for to, source in pairs for field in (address(to), address(source), len(to))
        ]
        table[:] = np.frombuffer(struct.pack(f"{len(fields)}Q", *fields), np.uint8)
        assert device.run("copy_pieces", len(pairs), table, **order) == 0
        for case, (to, source) in zip(cases, pairs, strict=True):
            assert to.tobytes() == source.tobytes(), case

    return check_copy


# One misalignment for each width of load.
WIDTHS = [0, 4, 1]


@pytest.mark.parametrize("shift", WIDTHS)
def test_leaf_is_xxh3_128_around_each_stripe_of_a_block(check_hash, shift):
    for stripe, step in itertools.product(range(1024, 2048, 64), (1, 63, 64)):
        check_hash(stripe + step, shift=shift)


@pytest.mark.parametrize("shift", WIDTHS)
def test_leaf_is_xxh3_128_around_blocks_and_leaves(check_hash, shift):
    blocks = [2, 3, 4, 5, 8, 16, 17, 32, 48]
    for block, step in itertools.product(blocks, (-1, 0, 1, 65)):
        check_hash(1024 * block + step, shift=shift)


@pytest.mark.parametrize("shift", range(16))
def test_leaf_is_xxh3_128_at_every_alignment(check_hash, shift):
    check_hash(5000, shift=shift)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("row_bytes", "rows"),
    [(1025, 17), (1040, 7), (1028, 8), (2050, 9), (3 * LEAF + 5, 3), (9 * LEAF, 1)],
)
def test_leaves_are_numbered_row_by_row(check_hash, row_bytes, rows, backwards):
    check_hash(row_bytes, rows, backwards=backwards)


@pytest.mark.parametrize("backwards", [False, True])
def test_another_secret_gives_the_digest_that_the_host_does(check_hash, backwards):
    def on_host(leaf, secret):
        return _core.digest(leaf, secret, _core.digest_paths()[0])

    secret = random.Random(backwards).randbytes(192)
    check_hash(3001, 9, secret=secret, oracle=on_host, backwards=backwards)


@pytest.mark.parametrize("to", range(16))
def test_pieces_are_copied_between_any_alignments(check_copy, to):
    check_copy([(53, to, source) for source in range(16)], backwards=to % 2)


@pytest.mark.parametrize(("to", "source"), [(0, 0), (3, 3), (1, 5), (0, 1)])
def test_pieces_of_any_size_are_copied(check_copy, to, source):
    edges = [edge + step for edge in (16, 1024, 4096, 16384) for step in (-1, 0, 1, 17)]
    check_copy([(size, to, source) for size in [0, 1, 2, 3, 4, 13, *edges, 256 << 10]])


def test_one_byte_too_many_is_noticed(library):
    device = Device(library)
    data, digest = device.allocate(2000, READ), device.allocate(16, WRITE)
    secret = np.frombuffer(DEFAULT_SECRET, np.uint64)
    assert device.run("hash_leaves", 1, data, 2001, 1, secret, digest) > 0
    assert device.run("hash_leaves", 1, address(data) - 1, 2000, 1, secret, digest) > 0
    assert device.run("hash_leaves", 1, data, 2000, 1, secret, address(digest) + 8) > 0
