"""Only a value that the fleet wrote under a key answers it, and no other key is touched."""

import os
import random

import pytest

import servecore as sc


def flip(value, place):
    return value[:place] + bytes([value[place] ^ 1]) + value[place + 1 :]


def assert_all_missed(fleet, cache, lookups):
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.errors, stats.entries) == (0, lookups, lookups, 0)
    assert cache.remote_stats().errors == lookups
    assert cache.remote_stats().connected


def test_truncated_extended_altered_or_foreign_value_is_a_counted_miss(fleet):
    fleet.put(fleet.host(), "x", "answer")
    (name,), client, reader = fleet.names(), fleet.server.client, fleet.host()
    good = client.get(name)
    bad = [good[:length] for length in range(len(good))]
    bad += [flip(good, place) for place in range(len(good))]
    bad += [good + b"\0", os.urandom(len(good)), b"answer"]
    for value in bad:
        client.set(name, value, keepttl=True)
        assert fleet.get(reader, "x") is None
    assert_all_missed(fleet, reader, len(bad))
    client.set(name, good, keepttl=True)
    assert fleet.get(reader, "x") == "answer"


def test_large_value_that_is_altered_anywhere_is_a_counted_miss(fleet):
    response = random.Random(0).randbytes(5000)
    fleet.put(fleet.host(), "x", response)
    (name,), client, reader = fleet.names(), fleet.server.client, fleet.host()
    good = client.get(name)
    bad = [flip(good, place) for place in range(0, len(good), 7)]
    bad += [good[:-1024], good + bytes(1024)]
    bad += [good[:200] + good[1224:2248] + good[200:1224] + good[2248:]]
    for value in bad:
        client.set(name, value, keepttl=True)
        assert fleet.get(reader, "x") is None
    assert_all_missed(fleet, reader, len(bad))
    client.set(name, good, keepttl=True)
    assert fleet.get(reader, "x") == response


def test_value_under_another_key_is_a_counted_miss(fleet):
    writer, reader, client = fleet.host(), fleet.host(), fleet.server.client
    for request in "xy":
        fleet.put(writer, request, request.upper())
    names = fleet.names()
    client.mset(dict(zip(names, client.mget(names[::-1]), strict=True)))
    assert [fleet.get(reader, request) for request in "xy"] == [None, None]
    assert_all_missed(fleet, reader, 2)


def test_value_of_the_wrong_type_is_a_counted_miss_and_is_replaced(fleet):
    fleet.put(fleet.host(), "x", "answer")
    (name,), reader = fleet.names(), fleet.host()
    fleet.server.client.delete(name)
    fleet.server.client.rpush(name, "a list")
    assert fleet.get(reader, "x") is None
    assert_all_missed(fleet, reader, 1)
    fleet.put(reader, "x", "again")
    assert fleet.get(fleet.host(), "x") == "again"


def test_bad_row_is_computed_again_alone(fleet):
    sizes, hosts = [], (fleet.host(), fleet.host())

    def double(x):
        sizes.append(len(x))
        return [2 * item for item in x]

    first, second = (host.memoize_rows("x", model="m", version=1)(double) for host in hosts)
    first([1, 2, 3])
    assert hosts[0].flush()
    fleet.server.client.append(fleet.names()[0], "!")
    assert (second([1, 2, 3]), sizes, hosts[1].stats().errors) == ([2, 4, 6], [3, 1], 1)


@pytest.mark.parametrize("other", [{"secret": b"another fleet's key"}, {"prefix": "other"}])
def test_fleets_share_neither_answers_nor_invalidations(fleet, other):
    fleet.put(fleet.host(), "x", "ours")
    stranger = fleet.host(**other)
    assert fleet.get(stranger, "x") is None
    fleet.put(stranger, "x", "theirs")
    stranger.clear()
    assert fleet.get(fleet.host(), "x") == "ours"


def test_secret_may_be_a_str(fleet):
    fleet.put(fleet.host(), "x", "answer")
    assert fleet.get(fleet.host(secret=fleet.secret.decode()), "x") == "answer"


@pytest.mark.parametrize(
    ("secret", "error"), [(None, ValueError), (b"fifteen bytes..", ValueError), (16, TypeError)]
)
def test_secret_of_16_bytes_is_required(fleet, secret, error):
    with pytest.raises(error, match="secret") as raised:
        sc.Cache("1MiB", remote=fleet.remote(), secret=secret)
    assert "fifteen" not in str(raised.value)


def test_server_sees_no_secret_request_or_model_name(fleet):
    fleet.put(cache := fleet.host(), "private request", "answer", model="private model")
    cache.invalidate("private too")
    client, (name,) = fleet.server.client, fleet.names()
    seen = repr(
        [
            name,
            client.get(name),
            fleet.invalidations_key(),
            client.hgetall(fleet.invalidations_key()),
        ]
    )
    assert "private" not in seen
    assert fleet.secret.decode() not in seen + repr(cache)


def test_keys_of_others_are_untouched(start_fleet):
    fleet = start_fleet()
    client = fleet.server.client
    foreign = {b"epochs": b"1", b"x": b"2", f"{fleet.prefix}:theirs".encode(): b"3"}
    client.mset(foreign)
    cache = fleet.host()
    fleet.put(cache, "x", "answer")
    cache.delete(cache.key("x", model="m"))
    fleet.put(cache, "y", "answer")
    cache.invalidate("m")
    cache.clear()
    cache.close()
    assert client.mget(foreign) == list(foreign.values())
    assert all(name.startswith(fleet.prefix.encode()) for name in {*client.keys()} - {*foreign})
    assert not any(word in str(client.info("commandstats")) for word in ("flush", "scan"))
