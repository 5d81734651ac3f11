"""No answer comes from before an `invalidate` or a `clear`."""

import pytest

IDENTITIES = [("m", None), ("m", 1), ("m", 2), ("other", 1)]

forgetting = pytest.mark.parametrize(
    "forget",
    [
        lambda cache: cache.invalidate("m"),
        lambda cache: cache.invalidate("m", version=1),
        lambda cache: cache.clear(),
    ],
    ids=["model", "version", "clear"],
)


@pytest.mark.parametrize(
    ("target", "survivors"),
    [
        (("m",), [("other", 1)]),
        (("m", 1), [("m", None), ("m", 2), ("other", 1)]),
        (("m", "2"), [("m", None), ("m", 1), ("other", 1)]),
        (("m", 3), IDENTITIES),
        (("unknown",), IDENTITIES),
    ],
)
def test_invalidate_removes_what_it_names_and_no_more(cache, target, survivors):
    def keys():
        return [cache.key("request", model=model, version=version) for model, version in IDENTITIES]

    for key, identity in zip(keys(), IDENTITIES, strict=True):
        cache.put(key, identity)
    cache.invalidate(*target)
    assert len(cache) == len(survivors)
    assert list(filter(None, map(cache.get, keys()))) == survivors


@forgetting
def test_forgotten_entries_give_back_their_bytes_at_once(cache, put_all, forget):
    empty = cache.stats().used_bytes
    put_all(cache, range(500), bytes(1000), version=1)
    forget(cache)
    assert (len(cache), cache.stats().used_bytes) == (0, empty)


@forgetting
def test_slow_miss_cannot_be_stored_afterwards(cache, forget):
    early = cache.key("request", model="m", version=1)
    forget(cache)
    assert cache.put(early, "stale") is False
    assert len(cache) == 0


@forgetting
def test_old_key_cannot_reach_a_new_answer(cache, put_all, forget):
    [early] = put_all(cache, ["request"], "old", version=1)
    forget(cache)
    [late] = put_all(cache, ["request"], "new", version=1)
    assert early != late
    assert cache.get(early) is None
    assert cache.delete(early) is False
    assert cache.get(late) == "new"


@forgetting
def test_old_key_never_comes_back_to_life(small_cache, forget):
    early = small_cache.key("request", model="m", version=1)
    for _ in range(1000):
        forget(small_cache)
        assert small_cache.put(early, "stale") is False


def test_key_of_an_untouched_version_stays_usable(cache):
    key = cache.key("request", model="m", version=2)
    cache.invalidate("m", 1)
    cache.invalidate("other")
    assert cache.put(key, "answer") is True


@pytest.mark.parametrize("by_version", [False, True])
def test_more_names_than_the_table_holds_stay_correct(cache, by_version):
    identities = [("m", n) if by_version else (f"model{n}", None) for n in range(5000)]
    keys = [cache.key("request", model=model, version=version) for model, version in identities]
    assert all(cache.put(key, n) for n, key in enumerate(keys))
    assert [cache.get(key) for key in keys] == list(range(5000))

    for n in range(0, 5000, 97):
        model, version = identities[n]
        cache.invalidate(model, version)
        assert cache.put(keys[n], "stale") is False
        assert cache.get(cache.key("request", model=model, version=version)) is None
    assert all(cache.get(key, n) == n for n, key in enumerate(keys))

    cache.invalidate("m")
    assert not by_version or len(cache) == 0
