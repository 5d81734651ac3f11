"""What one host has computed, another finds, through each way into the cache."""

import asyncio
import dataclasses
import time

import numpy as np
import pytest
from waiting import eventually

import servecore as sc

MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * {scale})]) for x in inputs]
"""
CONFIG = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
response_cache { enable: true }
"""


def never():
    raise AssertionError("computed again")


def counts(cache):
    stats = cache.stats()
    assert stats.hits + stats.misses == stats.lookups
    return stats.hits, stats.misses


def called(function, *args):
    result = function(*args)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


@pytest.fixture(params=["sync", "async"])
def flavour(request):
    """Leave a function as it is, or make it async."""

    def as_async(function):
        async def wrapper(*args):
            return function(*args)

        wrapper.__wrapped__ = function
        return wrapper

    return as_async if request.param == "async" else lambda function: function


@pytest.mark.parametrize(
    "response",
    [
        {"y": np.arange(6, dtype=">f4").reshape(2, 3), "rest": ("a", b"b", [1, 2.5, None])},
        np.arange(300_000),
        None,
    ],
    ids=["tree", "large", "none"],
)
def test_another_host_gets_the_same_response(fleet, assert_same, response):
    first, second = fleet.host(), fleet.host()
    fleet.put(first, "x", response)
    for _ in ("remote", "local"):
        assert_same(second.get(second.key("x", model="m"), "missing"), response)


def test_remote_hit_is_kept_and_counts_as_a_hit(fleet, round_trips):
    first, second = fleet.host(), fleet.host()
    fleet.put(first, "x", np.zeros(3))
    round_trips.clear()
    fleet.get(second, "x")[:] = 7
    assert fleet.get(second, "x").tolist() == [0, 0, 0]
    assert len(round_trips) == 1
    assert fleet.get(second, "y") is None
    assert counts(second) == (2, 1)
    assert second.stats("m").hits == 2
    assert second.flush()
    assert second.remote_stats() == sc.RemoteStats(
        connected=True, hits=1, misses=1, errors=0, writes=0, dropped_writes=0, queued_bytes=0
    )


def test_response_too_large_for_this_host_is_still_served(fleet):
    fleet.put(fleet.host(), "x", bytes(500_000))
    assert fleet.get(small := fleet.host(size="256KiB"), "x") == bytes(500_000)
    assert len(small) == 0


@pytest.mark.parametrize("size", [4, 10_000])
def test_only_the_same_request_model_and_version_hit(fleet, size):
    first, second = fleet.host(), fleet.host()
    x = np.zeros(size, np.int32)
    fleet.put(first, x, "answer", version=1)
    assert fleet.get(second, x + 1, version=1) is None
    assert fleet.get(second, x.view(np.float32), version=1) is None
    assert fleet.get(second, x, version=2) is None
    assert fleet.get(second, x, version=1, model="other") is None
    assert fleet.get(second, x, version="1") == "answer"


def look_up_x(remote, secret):
    with sc.Cache("1MiB", remote=remote, secret=secret) as cache:
        return cache.get(cache.key("x", model="m")), cache.stats().errors, len(cache)


def test_class_that_this_host_lacks_is_a_counted_miss(fleet, children):
    @dataclasses.dataclass
    class Unknown:
        value: int

    fleet.put(fleet.host(), "x", Unknown(1))
    assert children.start(look_up_x, fleet.remote(), fleet.secret).get() == (None, 1, 0)


@pytest.mark.parametrize("method", ["get_or_compute", "aget_or_compute"])
def test_get_or_compute_computes_once_in_the_fleet(fleet, method):
    first, second = fleet.host(), fleet.host()
    assert called(getattr(first, method), first.key("x", model="m"), lambda: 7) == 7
    assert first.flush()
    assert called(getattr(second, method), second.key("x", model="m"), never) == 7
    assert (counts(first), counts(second)) == ((0, 1), (1, 0))


def test_memoized_function_runs_once_in_the_fleet(fleet, flavour):
    calls, hosts = [], (fleet.host(), fleet.host())
    double = flavour(lambda x: calls.append(x) or 2 * x)
    first, second = (host.memoize(model="m", version=1)(double) for host in hosts)
    assert called(first, 4) == 8
    assert hosts[0].flush()
    assert (called(second, 4), called(second, 5), calls) == (8, 10, [4, 5])
    assert (second.cache_info().hits, second.cache_info().misses) == counts(hosts[1]) == (1, 1)


@pytest.mark.parametrize("identity", [{}, {"model": "m"}, {"version": 1}])
def test_memoizing_needs_a_model_and_a_version(fleet, identity):
    cache = fleet.host()
    with pytest.raises(ValueError, match="does not identify its weights"):
        cache.memoize(**identity)
    with pytest.raises(ValueError, match="does not identify its weights"):
        cache.memoize_rows("x", **identity)


def test_batch_computes_only_the_rows_that_no_host_has(fleet, flavour):
    batches, hosts = [], (fleet.host(), fleet.host())
    double = flavour(lambda x: batches.append(x.tolist()) or 2 * x)
    first, second = (host.memoize_rows("x", model="m", version=1)(double) for host in hosts)
    called(first, np.array([1, 2]))
    assert hosts[0].flush()
    assert called(second, np.array([2, 3, 1, 2])).tolist() == [4, 6, 2, 4]
    assert batches == [[1, 2], [3]]
    assert (second.cache_info().hits, second.cache_info().misses) == counts(hosts[1]) == (3, 1)
    assert len(hosts[1]) == 3


def test_batch_is_one_round_trip(fleet, round_trips):
    hosts, x = (fleet.host(), fleet.host()), np.arange(500)
    first, second = (h.memoize_rows("x", model="m", version=1)(lambda x: -x) for h in hosts)
    first(x)
    assert hosts[0].flush()
    round_trips.clear()
    assert second(x).tolist() == (-x).tolist()
    assert (len(round_trips), counts(hosts[1])) == (1, (500, 0))


@pytest.mark.parametrize(("axis", "computed"), [(1, [4]), ((), [4, 6])], ids=["pooled", "padded"])
def test_masked_row_is_shared_at_the_paddings_that_it_fits(fleet, axis, computed):
    lengths, hosts = [], (fleet.host(), fleet.host(), fleet.host())

    def embed(ids, mask):
        lengths.append(ids.shape[1])
        return (ids * mask).sum(axis)

    for host, length in zip(hosts, (4, 4, 6), strict=True):
        ids = np.array([[5, 6] + [0] * (length - 2)])
        memoized = host.memoize_rows("ids", mask="mask", model="m", version=1)(embed)
        assert memoized(ids, (ids > 0).astype(int)).tolist() == ids.sum(axis).tolist()
        assert host.flush()
    assert lengths == computed
    assert counts(hosts[1]) == (1, 0)


@pytest.mark.parametrize("way", ["aget_or_compute", "memoize", "memoize_rows"])
def test_loop_runs_on_while_the_server_is_silent(fleet, way):
    async def double(x):
        return [2 * item for item in x]

    def ask(host):
        if way == "aget_or_compute":
            return host.aget_or_compute(host.key(4, model="m"), lambda: double([4]))
        names = ["x"] if way == "memoize_rows" else []
        return getattr(host, way)(*names, model="m", version=1)(double)([4])

    async def main():
        await ask(first)
        assert first.flush()
        with fleet.server.frozen():
            task = asyncio.create_task(ask(second))
            await asyncio.sleep(0.03)
            assert not task.done()
        return await task

    first, second = fleet.host(), fleet.host()
    assert asyncio.run(main()) == [8]
    assert counts(second) == (1, 0)


def test_cancelled_lookup_leaves_no_reply_for_the_next(fleet):
    first, second = fleet.host(), fleet.host()
    for request in "xy":
        fleet.put(first, request, request.upper())

    async def main():
        with fleet.server.frozen(), pytest.raises(TimeoutError):
            await asyncio.wait_for(second.aget_or_compute(second.key("x", model="m"), never), 0.02)
        return await second.aget_or_compute(second.key("y", model="m"), never)

    assert asyncio.run(main()) == "Y"


@pytest.mark.parametrize("method", ["infer", "ainfer"])
def test_repositories_share_the_answers_of_the_same_files_only(fleet, tmp_path, method):
    def ask(host, scale):
        folder = tmp_path / host / "m"
        (folder / "1").mkdir(parents=True)
        (folder / "1" / "model.py").write_text(MODEL.format(scale=scale))
        vouched = 'parameters { key: "servecore.depends_on" value { string_value: "" } }'
        (folder / "config.pbtxt").write_text(f"{CONFIG} {vouched}")
        with sc.Repository(folder.parent, cache=(cache := fleet.host())) as repo:
            outputs = called(getattr(repo, method), "m", {"x": np.ones(1, np.float32)})
            assert cache.flush()
        assert counts(cache) == (outputs.cached, not outputs.cached)
        return outputs["y"].item(), outputs.cached

    assert [ask("a", 2), ask("b", 2), ask("c", 3)] == [(2, False), (2, True), (3, False)]


def test_entry_is_kept_for_the_ttl_that_is_left(fleet):
    first, second = fleet.host(), fleet.host(ttl=3600)
    fleet.put(first, "x", "answer", ttl=1000)
    (name,) = fleet.names()
    assert 900 < fleet.server.client.ttl(name) <= 1000

    def is_fetched_near_its_end():
        fleet.put(fleet.host(), "x", "answer", ttl=1000)
        fleet.server.client.pexpire(name, 200)
        return fleet.get(second, "x") == "answer"

    eventually(is_fetched_near_its_end)
    time.sleep(0.25)
    assert fleet.get(second, "x") is None


def test_server_cannot_make_a_ttl_endless(fleet):
    fleet.put(fleet.host(), "x", "answer", ttl=1000)
    fleet.server.client.persist(*fleet.names())
    assert fleet.get(fleet.host(), "x") is None


@pytest.mark.parametrize("ttl", [None, 5000])
def test_server_keeps_nothing_beyond_max_ttl(fleet, ttl):
    fleet.put(fleet.host(max_ttl=1000), "x", "answer", ttl=ttl)
    assert 900 < fleet.server.client.ttl(*fleet.names()) <= 1000
