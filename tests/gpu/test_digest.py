"""The kernel computes XXH3-128 of each leaf, as the xxhash package does."""

import numpy as np
import pytest
from xxh3_secret import DEFAULT_SECRET

from servecore import _core

xxhash = pytest.importorskip("xxhash")

LEAF = 16384


# Sizes around the boundaries of a stripe, a block, a leaf and a thread block, and one large size.
SIZES = [1025, *(n + d for n in (1088, 2048, LEAF, 2 * LEAF, 9 * LEAF) for d in (-1, 0, 1)), 5**10]


def expected_digest(data):
    starts = [index * LEAF for index in range(max(1, len(data) // LEAF))]
    leaves = [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    digests = (xxhash.xxh3_128_intdigest(leaf).to_bytes(16, "little") for leaf in leaves)
    return xxhash.xxh3_128_intdigest(b"".join(digests))


@pytest.mark.parametrize("offset", [0, 1, 4, 8])
def test_digest_is_xxh3_of_the_leaves_digests_at_any_alignment(library, offset):
    for size in SIZES:
        host = np.random.default_rng(size).integers(0, 256, offset + size, np.uint8)
        digest = _core.device_digest(library.upload(host)[offset:], DEFAULT_SECRET)
        assert digest == expected_digest(host[offset:].tobytes()), size


def test_digest_under_another_secret_agrees_with_the_host(pytorch):
    rng, path = np.random.default_rng(0), _core.digest_paths()[0]
    secret, host = rng.bytes(192), rng.integers(0, 256, LEAF + 77, np.uint8)
    leaf = _core.digest(host.tobytes(), secret, path).to_bytes(16, "little")
    assert _core.device_digest(pytorch.upload(host), secret) == _core.digest(leaf, secret, path)
