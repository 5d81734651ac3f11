"""Making a cache, and closing it."""

import pytest

import servecore as sc

USES = {
    "key": lambda cache, key: cache.key(1, model="m"),
    "get": lambda cache, key: cache.get(key),
    "put": lambda cache, key: cache.put(key, 1),
    "delete": lambda cache, key: cache.delete(key),
    "evict": lambda cache, key: cache.evict(),
    "invalidate": lambda cache, key: cache.invalidate("m"),
    "clear": lambda cache, key: cache.clear(),
    "stats": lambda cache, key: cache.stats(),
    "len": lambda cache, key: len(cache),
}


@pytest.mark.parametrize(
    ("size", "capacity"),
    [
        (16_384, 16_384),
        (1_000_003, 1_000_003),
        ("16KiB", 16_384),
        ("100KB", 100_000),
        ("3MiB", 3_145_728),
        ("0.5 mib", 524_288),
        ("512MB", 512_000_000),
        ("1.5 gb", 1_500_000_000),
        ("2GiB", 2_147_483_648),
        ("1Gi", 1_073_741_824),
        ("512Mi", 536_870_912),
        ("64Ki", 65_536),
    ],
)
def test_size_is_bytes_or_a_number_with_a_unit(put_all, size, capacity):
    with sc.Cache(size) as cache:
        assert cache.stats().capacity == capacity
        [key] = put_all(cache, ["request"], "response")
        assert cache.get(key) == "response"


@pytest.mark.parametrize(
    "size",
    [
        "",
        "big",
        "MB",
        "Mi",
        "65536i",
        "12 parsecs",
        "-1GB",
        "1GB extra",
        "1.2.3MB",
        "nanGB",
        b"1MB",
        1e6,
        True,
        None,
    ],
    ids=repr,
)
def test_malformed_size_shows_the_accepted_forms(size):
    with pytest.raises(ValueError, match=r"\d ?[KMG]i?B.*\d ?[KMG]i?B"):
        sc.Cache(size)


@pytest.mark.parametrize("size", [0, -1, 16_383, "16KB", "0GB", "257GiB", 2**38 + 1, 2**70])
def test_size_out_of_range_shows_the_range(size):
    with pytest.raises(ValueError, match=r"16 ?KiB.*256 ?GiB"):
        sc.Cache(size)


def test_options_are_keyword_only():
    with pytest.raises(TypeError):
        sc.Cache("1MiB", 60)


def test_empty_cache_is_truthy(cache):
    assert len(cache) == 0
    assert cache


@pytest.mark.parametrize("use", USES)
def test_use_after_close_raises(cache, put_all, use):
    [key] = put_all(cache, [0], "response")
    cache.close()
    cache.close()
    with pytest.raises(ValueError, match="closed"):
        USES[use](cache, key)


def test_memoized_function_raises_once_its_cache_is_closed(cache):
    identity = cache.memoize(lambda x: x)
    identity(1)
    cache.close()
    with pytest.raises(ValueError, match="closed"):
        identity(1)


def test_leaving_the_block_closes_the_cache_and_lets_errors_out():
    with pytest.raises(KeyError), sc.Cache("1MiB") as cache:
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        cache.stats()
