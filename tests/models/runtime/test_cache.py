"""A repository's cached answers are shared only between equal requests to equal weights."""

import asyncio
import functools
import importlib
import os
import time

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc

CACHED = "response_cache { enable: true } "
X = np.array([1, 2], np.float32)


@pytest.fixture
def repo(folder, cache):
    folder.add("m", scale=3, config=CACHED)
    return folder.open(cache=cache)


def test_hit_equals_the_models_answer(repo, cache, probe, assert_same):
    miss, hit = (repo.infer("m", {"x": X.copy()}) for _ in range(2))
    assert type(hit) is type(miss)
    assert_same(dict(hit), {"y": np.array([3, 6], np.float32)})
    assert (miss.cached, hit.cached, hit.version) == (False, True, 1)
    assert min(miss.lookup_ns, miss.insert_ns, hit.lookup_ns) > 0 == hit.insert_ns
    assert (cache.stats("m").hits, cache.stats("m").misses, probe.count("infer m/1")) == (1, 1, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_cost_leaves_out_the_wait_for_an_instance(repo, cache, probe, threads, is_async):
    pause = probe.pause_at("infer m/1")
    threads.start(repo.infer, "m", {"x": -X})
    pause.wait_until_reached()
    infer = (lambda *args: asyncio.run(repo.ainfer(*args))) if is_async else repo.infer
    started_at = time.monotonic_ns()
    queued = threads.start(infer, "m", {"x": X})
    eventually(lambda: repo.stats()["m", 1].pending == 1)
    threads.settle()
    time.sleep(0.1)
    pause.resume()
    queued.result()
    assert repo.infer("m", {"x": X}).cached
    assert 0 < cache.stats().saved_ns <= time.monotonic_ns() - started_at - 100_000_000


def test_infer_ainfer_and_handles_share_answers(repo, probe):
    asyncio.run(repo.ainfer("m", {"x": X}))
    assert repo.infer("m", {"x": X}, version=1).cached
    assert asyncio.run(repo.ainfer("m", {"x": X})).cached
    with repo.acquire("m") as model:
        assert model.infer({"x": X}).cached
    assert probe.count("infer m/1") == 1


@pytest.mark.parametrize("through_handle", [False, True])
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_buffer_refilled_during_ainfer_changes_no_answer(
    repo, probe, through_handle, fresh, library
):
    buffer, pause = X.copy(), probe.pause_at("infer m/1")
    inputs = {"x": importlib.import_module(library).asarray(buffer)}

    async def refill(ainfer):
        task = asyncio.create_task(ainfer(inputs, fresh=fresh))
        await asyncio.to_thread(pause.wait_until_reached)
        buffer[:] = 0
        pause.resume()
        return await task

    with repo.acquire("m") as handle:
        ainfer = handle.ainfer if through_handle else functools.partial(repo.ainfer, "m")
        assert asyncio.run(refill(ainfer))["y"].tolist() == [3, 6]
    buffer[:] = X
    later = repo.infer("m", inputs)
    assert (later["y"].tolist(), later.cached) == ([3, 6], True)


def test_caller_owns_its_answer(repo):
    for _ in range(3):
        result = repo.infer("m", {"x": X})
        assert result["y"].tolist() == [3, 6]
        result.pop("y")[:] = 0


@pytest.mark.parametrize("config", ["", "response_cache { enable: false }"])
def test_cache_is_used_only_by_models_that_ask(folder, cache, ask, config):
    folder.add("m", config=config)
    repo = folder.open(cache=cache)
    assert [ask(repo).cached, ask(repo).cached, cache.stats().lookups] == [False, False, 0]


@pytest.mark.filterwarnings("ignore::servecore.ConfigWarning")
def test_model_that_asks_for_a_cache_serves_without_one(folder, ask):
    folder.add("m", config=CACHED)
    repo = folder.open()
    assert [ask(repo).cached, ask(repo).cached] == [False, False]


def test_inputs_outputs_and_parameters_are_each_part_of_the_key(serve_spied, spy, cache):
    spy.respond = lambda inputs: dict.fromkeys("yz", np.float32([len(spy.requests)]))
    repo = serve_spied(CACHED + 'output { name: "z" data_type: TYPE_FP32 dims: 1 }', cache=cache)
    requests = [(X, {}), (X + 1, {}), (X, {"outputs": ["y"]}), (X, {"outputs": ["z"]})]
    requests += [(X, {"parameters": {"k": value}}) for value in (1, 2, 1.0, True, "1")]
    for cached in False, True:
        for number, (x, options) in enumerate(requests, 1):
            result = repo.infer("m", {"x": x}, **options)
            assert result.cached is cached
            expected = dict.fromkeys(options.get("outputs", "yz"), number)
            assert {name: value.item() for name, value in result.items()} == expected


def test_strings_are_cached(serve_spied, spy, cache, assert_same):
    spy.respond = lambda inputs: {"y": inputs["x"] + b"!\0"}
    signature = 'input { name: "x" data_type: TYPE_STRING dims: 1 }'
    repo = serve_spied(CACHED, signature=signature, cache=cache)
    miss, hit = (repo.infer("m", {"x": np.array(["hi"], object)}) for _ in range(2))
    assert hit.cached
    assert_same(dict(hit), dict(miss))


def test_bad_request_is_refused_when_a_similar_one_is_cached(repo):
    repo.infer("m", {"x": X})
    for bad in X.view(np.int32), X.reshape(1, 2), object():
        with pytest.raises(sc.InvalidRequest, match=r"\bx\b"):
            repo.infer("m", {"x": bad})


def test_failure_is_not_cached(repo, probe, ask):
    probe.fail("infer m/1")
    with pytest.raises(sc.InferenceError):
        ask(repo)
    assert ask(repo).cached is False


def test_answer_too_large_for_the_cache_is_still_given(folder, small_cache):
    folder.add("m", scale=2, config=CACHED)
    result = folder.open(cache=small_cache).infer("m", {"x": np.ones(1 << 17, np.float32)})
    assert (result["y"] == 2).all()
    assert len(small_cache) == 0


def test_equal_requests_in_flight_share_one_computation(repo, probe, threads):
    pause = probe.pause_at("infer m/1")
    calls = [threads.start(repo.infer, "m", {"x": X}) for _ in range(4)]
    pause.wait_until_reached()
    eventually(lambda: repo.inflight() == {("m", 1): 4})
    threads.settle()
    pause.resume()
    results = [call.result() for call in calls]
    assert probe.count("infer m/1") == 1
    assert sorted(result.cached for result in results) == [False, True, True, True]
    for result in results:
        assert result["y"].tolist() == [3, 6]
        result["y"][:] = 0


def test_hit_does_not_wait_for_a_busy_instance(repo, probe, ask, threads):
    ask(repo)
    pause = probe.pause_at("infer m/1")
    threads.start(repo.infer, "m", {"x": X})
    pause.wait_until_reached()
    assert threads.start(ask, repo).result(DEADLINE).cached


def test_versions_have_their_own_answers_and_invalidation(folder, cache, ask):
    for version in 6, 7:
        folder.add("m", version, config=CACHED + "version_policy { all {} }")
    repo = folder.open(cache=cache)
    assert [ask(repo, version=version).scale for version in (6, 7)] == [6, 7]
    cache.invalidate("m", 7)
    assert [ask(repo, version=version).cached for version in (6, 7, 7)] == [True, False, True]


def test_explicit_reload_drops_answers_even_if_no_file_changed(repo, ask):
    ask(repo)
    repo.load("m").result(DEADLINE)
    assert [ask(repo).cached, ask(repo).cached] == [False, True]


def test_version_that_stays_loaded_keeps_its_answers(folder, cache, ask):
    folder.add("m", 1, config=CACHED + "version_policy { all {} }")
    repo = folder.open(cache=cache)
    ask(repo)
    folder.add("m", 2)
    repo.load("m").result(DEADLINE)
    assert ask(repo, version=1).cached


def test_unloaded_model_gives_no_cached_answer(repo, ask):
    ask(repo)
    repo.unload("m").result(DEADLINE)
    with pytest.raises(sc.ModelUnavailable):
        ask(repo)


def test_old_weights_answer_in_flight_never_reaches_the_new(repo, folder, probe, ask, threads):
    pause = probe.pause_at("infer m/1")
    slow = threads.start(ask, repo)
    pause.wait_until_reached()
    folder.add("m", scale=5)
    repo.load("m").result(DEADLINE)
    assert threads.start(ask, repo).result(DEADLINE).scale == 5
    pause.resume()
    assert slow.result().scale == 3
    assert ask(repo).scale == 5


@pytest.fixture(params=["new files", "unseen state"])
def change_weights(request, folder, spy):
    """Make later instances of the spy answer 5, with or without a change to the model's files."""
    unseen = {"scale": 1}
    load = spy.__init__

    def load_scale(self, spec):
        load(self, spec)
        self.scale = unseen["scale"]

    spy.__init__ = load_scale
    spy.respond = lambda inputs: {"y": inputs["x"] * spy.requests[-1].instance.scale}

    def change_weights():
        unseen["scale"] = 5
        if request.param == "new files":
            folder.write("m/1/data", "5")

    return change_weights


@pytest.mark.parametrize("unload_first", [False, True], ids=["reload", "unload-then-load"])
def test_handle_held_over_a_reload_shares_no_answers_with_it(
    change_weights, serve_spied, cache, ask, unload_first
):
    repo = serve_spied(CACHED, cache=cache)
    with repo.acquire("m") as old:
        change_weights()
        if unload_first:
            repo.unload("m")
        repo.load("m").result(DEADLINE)
        for _ in range(2):
            assert old.infer({"x": np.ones(1, np.float32)})["y"].item() == 1
            assert ask(repo).scale == 5


def test_request_just_after_a_reloads_invalidation_stores_no_old_answer(
    change_weights, serve_spied, probe, ask
):
    class Probed(sc.Cache):
        def invalidate(self, *args, **kwargs):
            super().invalidate(*args, **kwargs)
            probe("invalidated")

    repo = serve_spied(CACHED, cache=Probed("1MiB"))
    change_weights()
    probe.on("invalidated", lambda: ask(repo))
    repo.load("m").result(DEADLINE)
    assert probe.count("infer m/1") == 1
    assert ask(repo).scale == 5


def test_load_after_an_unload_gets_no_earlier_answers(change_weights, serve_spied, cache, ask):
    repo = serve_spied(CACHED, cache=cache)
    ask(repo)
    repo.unload("m").result(DEADLINE)
    change_weights()
    repo.load("m").result(DEADLINE)
    assert ask(repo).scale == 5


@pytest.fixture
def second_worker_hits(folder, spy, cache, ask):
    """Tell whether a second repository, opened after `change`, finds the first one's answer."""

    def second_worker_hits(change, **options):
        folder.add("m", config='backend: "spy"' + CACHED)
        folder.write("m/vocabulary.txt", "abc")
        first = folder.open(cache=cache, backends={"spy": spy})
        change()
        second = folder.open(cache=cache, backends={"spy": spy}, **options)
        ask(first)
        return ask(second).cached

    return second_worker_hits


def test_workers_with_equal_files_share_answers(second_worker_hits, folder):
    assert second_worker_hits(lambda: folder.add("m"))


@pytest.mark.parametrize("path", ["m/1/model.safetensors", "m/vocabulary.txt"])
def test_identity_is_the_files_content_not_their_size_and_time(second_worker_hits, folder, path):
    def flip_last_bit():
        file = folder / path
        before, content = file.stat(), file.read_bytes()
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert not second_worker_hits(flip_last_bit)


def test_identity_includes_file_names(second_worker_hits, folder):
    assert not second_worker_hits(lambda: (folder / "m/vocabulary.txt").rename(folder / "m/words"))


def test_identity_includes_the_config(second_worker_hits, folder):
    config = 'backend: "spy" parameters { key: "k" value { string_value: "v" } }' + CACHED
    assert not second_worker_hits(lambda: folder.configure("m", config))


def test_identity_includes_the_backends_settings(second_worker_hits):
    assert not second_worker_hits(lambda: None, backend_config={"spy": {"precision": "low"}})


def test_a_request_of_1_kib_is_kept_whole_to_be_compared(serve_spied, spy, cache):
    spy.respond = lambda inputs: {"y": inputs["x"][:1].copy()}
    repo, grown = serve_spied(CACHED, cache=cache), []
    for floats in 256, 257:
        before = cache.stats().used_bytes
        repo.infer("m", {"x": np.zeros(floats, np.float32)})
        grown.append(cache.stats().used_bytes - before)
    assert grown[0] > 1024 > grown[1]
