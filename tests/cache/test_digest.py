"""Every SIMD path computes XXH3-128, as the xxhash package does."""

import random

import pytest
import xxhash
from xxh3_secret import DEFAULT_SECRET

from servecore import _core

DATA = random.Random(0).randbytes(1 << 20)

# Every short-input case, then both sides of each stripe, buffer and block boundary.
LENGTHS = [*range(330), *(n + d for n in (512, 1024, 2048, 65_536) for d in (-64, -1, 0, 1, 64))]

pytestmark = pytest.mark.parametrize("path", _core.digest_paths())


@pytest.mark.parametrize("chunk", [0, 1, 63, 256, 1000])
def test_digest_equals_xxh3_128_however_it_is_fed(path, chunk):
    for length in [*LENGTHS, len(DATA)]:
        data = DATA[:length]
        expected = xxhash.xxh3_128_intdigest(data)
        assert _core.digest(data, DEFAULT_SECRET, path, chunk) == expected, length


@pytest.mark.parametrize("length", [0, 3, 8, 16, 128, 240, 241, 5000])
def test_digest_depends_on_the_secret_and_not_on_the_path(path, length):
    data, secret = DATA[:length], DATA[-192:]
    digest = _core.digest(data, secret, path)
    assert digest != xxhash.xxh3_128_intdigest(data)
    assert digest == _core.digest(data, secret, _core.digest_paths()[0], 100)


def test_secret_of_another_length_is_refused(path):
    with pytest.raises(ValueError, match="192"):
        _core.digest(DATA, DEFAULT_SECRET[:100], path)
