"""Every SIMD path computes XXH3-128, as the xxhash package does."""

import random

import pytest
import xxhash

from servecore import _core

# The default secret from XXH3's specification: the xxhash package cannot be given another.
DEFAULT_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)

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
