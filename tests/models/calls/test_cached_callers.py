"""A cached caller never answers from a callee's old weights."""

import uuid

import pytest
from disk_caches import open_cache
from waiting import DEADLINE, eventually

import servecore as sc

pytestmark = pytest.mark.filterwarnings("ignore::servecore.ConfigWarning")

CACHED = "response_cache { enable: true }\n"
ROWS = 'max_batch_size: 4 parameters { key: "servecore.cache_rows" value { string_value: "true" } }'
COMPLETE = 'parameters { key: "servecore.depends_on" value { string_value: "" } }\n'
READS_OUTSIDE = """
import os
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.scale = int(os.environ["SCALE"])

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        return [pb.InferenceResponse([pb.Tensor("y", x * self.scale)])]
"""


def load(repo, name="m"):
    repo.load(name).result(DEADLINE)


@pytest.fixture
def settles_on(answer):
    """Check that a request is computed with this answer, and is then a hit."""

    def settles_on(scale, repo, name="caller", **options):
        answers = [answer(repo, name, **options) for _ in range(2)]
        assert answers == [(scale, False), (scale, True)]

    return settles_on


@pytest.fixture
def outside(folder, add_caller, monkeypatch):
    """A caller of a model whose weights are not in its identity. Returns their setter."""
    folder.configure("m")
    folder.write("m/1/model.py", READS_OUTSIDE)
    add_caller("caller", "m", CACHED + COMPLETE)
    monkeypatch.setenv("SCALE", "2")
    return lambda scale: monkeypatch.setenv("SCALE", str(scale))


@pytest.mark.parametrize("how", ["exec", "async_exec", "thread"])
def test_a_swap_retires_the_answers_of_every_model_above(
    folder, add_caller, add_ensemble, cache, settles_on, answer, how
):
    folder.add("m", scale=2, config=CACHED)
    add_caller("low", "m", CACHED, how=how), add_ensemble("inner", "low", CACHED)
    add_caller("high", "inner", CACHED, how=how), add_ensemble("outer", "high", CACHED)
    repo = folder.open(cache=cache)
    for version, scale in [(1, 2), (1, 3), (2, 4), (2, 4)]:
        folder.add("m", version, scale=scale)
        load(repo)
        for name in ["m", "low", "inner", "high", "outer"]:  # so that each one's call is a hit
            settles_on(scale, repo, name)
    repo.unload("m").result(DEADLINE)
    with pytest.raises(sc.InferenceError, match="UNAVAILABLE"):
        answer(repo, "outer")


def test_polling_retires_them_too(folder, add_caller, add_ensemble, cache, settles_on):
    folder.add("m", config="")
    add_caller("low", "m"), add_caller("high", "low"), add_ensemble("e", "high", CACHED)
    repo = folder.open(cache=cache, control="poll", poll_seconds=0.01)
    settles_on(1, repo, "e")
    folder.add("m", 2)
    eventually(lambda: repo.state("m", 2) is sc.ModelState.READY)
    settles_on(2, repo, "e")


def test_a_named_version_is_not_the_latest(folder, add_caller, cache, settles_on, answer):
    folder.add("m", config="version_policy { all {} }")
    add_caller("caller", "m", CACHED), add_caller("named", "m", CACHED, options="model_version=1")
    repo = folder.open(cache=cache)
    settles_on(1, repo), settles_on(1, repo, "named")
    folder.add("m", 2, config="version_policy { all {} }")
    load(repo)
    settles_on(2, repo)
    assert answer(repo, "named")[0] == 1
    folder.add("m", 1, scale=7)
    load(repo)
    settles_on(7, repo, "named")


def test_the_request_may_choose_the_callee(folder, add_caller, cache, settles_on, answer):
    folder.add("m", scale=2, config=""), folder.add("n", scale=3, config="")
    add_caller("caller", "", CACHED)
    repo = folder.open(cache=cache)
    settles_on(2, repo, parameters={"caller": "m"}), settles_on(3, repo, parameters={"caller": "n"})
    with pytest.raises(sc.InferenceError, match="NOT_FOUND"):
        answer(repo, parameters={"caller": "nope"})
    assert answer(repo, parameters={"caller": "n"}) == (3, True)
    folder.add("n", scale=4)
    load(repo, "n")
    settles_on(4, repo, parameters={"caller": "n"})


@pytest.mark.parametrize("is_first_call", [True, False])
@pytest.mark.parametrize("event", ["infer caller", "infer m/1", "called by caller"])
def test_a_swap_while_the_caller_runs(
    folder, add_caller, cache, answer, probe, threads, event, is_first_call
):
    """The weights then go back, as polling allows with no invalidation, so both keys are tried."""
    folder.add("m", config="")
    add_caller("caller", "m", CACHED)
    repo = folder.open(cache=cache, control="poll", poll_seconds=0.01)
    if not is_first_call:
        answer(repo, x=[5])
    pause = probe.pause_at(event)
    call = threads.start(answer, repo)
    pause.wait_until_reached()
    folder.add("m", 2)
    eventually(lambda: repo.state("m", 2) is sc.ModelState.READY)
    pause.resume()
    assert call.result()[0] == (2 if event == "infer caller" else 1)
    assert answer(repo)[0] == 2
    folder.remove("m/2")
    eventually(lambda: repo.state("m", 2) is sc.ModelState.UNAVAILABLE)
    assert answer(repo)[0] == 1


@pytest.mark.parametrize("top", ["ensemble", "caller"])
def test_a_hit_brings_its_callees_to_the_model_above(
    folder, add_caller, add_ensemble, cache, answer, probe, top
):
    """The middle model first calls "m" after the key of the request above it has been made."""
    folder.add("first", config=""), folder.add("m", config="")
    add_caller("middle", "m", CACHED)
    add_ensemble("ensemble", "first middle", CACHED), add_caller("caller", "first middle", CACHED)

    def start():
        repo = folder.open(cache=cache)
        answer(repo, top, x=[5], parameters={"middle": ""})
        return repo

    repo = start()
    probe.on("infer first/1", lambda: answer(repo, "middle"))
    before = answer(repo, top)[0]
    folder.add("m", scale=11)
    assert answer(start(), top) == (before + 10, False)


def test_reloading_a_callee_with_a_complete_identity_retires_them_too(
    folder, add_caller, cache, settles_on
):
    folder.add("m", kind="onnx", config="")
    add_caller("caller", "m", CACHED)
    repo = folder.open(cache=cache)
    settles_on(1, repo)
    load(repo)
    settles_on(1, repo)


def test_an_invalidation_during_the_first_call_holds(
    folder, add_caller, cache, answer, settles_on, probe
):
    folder.add("m", config="")
    add_caller("caller", "m", CACHED)
    repo = folder.open(cache=cache)
    probe.on("called by caller", lambda: cache.invalidate("caller"))
    answer(repo)
    settles_on(1, repo)


def test_equal_first_requests_share_one_execution(
    folder, add_caller, cache, answer, probe, threads
):
    folder.add("m", config="")
    add_caller("caller", "m", CACHED)
    repo, pause = folder.open(cache=cache), probe.pause_at("infer caller")
    calls = [threads.start(answer, repo) for _ in range(4)]
    pause.wait_until_reached()
    threads.settle()
    pause.resume()
    assert sorted(call.result() for call in calls) == [(1, False), *[(1, True)] * 3]


def test_an_answer_made_without_a_failed_callee_is_not_stored(
    folder, add_caller, add_ensemble, cache, answer, settles_on, probe
):
    add_caller("caller", "m", CACHED, forgives=True), add_ensemble("e", "caller", CACHED)
    repo = folder.open(cache=cache)
    assert [answer(repo, "e"), answer(repo, "e")] == [(0, False)] * 2
    folder.add("m", scale=2, config="")
    load(repo)
    probe.fail("infer m/1")
    assert answer(repo, "e") == (0, False)
    settles_on(2, repo, "e")


def test_cached_rows_are_retired(folder, add_caller, cache, answer, settles_on):
    folder.add("m", config="max_batch_size: 4")
    add_caller("caller", "m", ROWS)
    repo = folder.open(cache=cache, control="poll", poll_seconds=0.01)
    assert answer(repo, x=[[1], [2], [1]]) == (4, False)
    settles_on(3, repo, x=[[1], [2]])
    assert answer(repo, x=[[2]]) == (2, True)
    folder.add("m", 10)
    eventually(lambda: repo.state("m", 10) is sc.ModelState.READY)
    settles_on(50, repo, x=[[2], [3]])
    restarted = folder.open(cache=cache)  # it knows of no callee, and so has the first key
    assert answer(restarted, x=[[1]]) == (10, False)


def test_workers_that_swap_at_different_moments(folder, add_caller, stack, answer, settles_on):
    folder.add("m", config="")
    add_caller("caller", "m", CACHED)
    stack.callback(sc.Cache.unlink, name := f"test-{uuid.uuid4().hex}")
    caches = [stack.enter_context(sc.Cache("1MiB", shared=name)) for _ in range(2)]
    first, second = [folder.open(cache=cache) for cache in caches]
    settles_on(1, first)
    answer(second, x=[5])
    assert answer(second) == (1, True)
    folder.add("m", scale=2)
    load(first)
    settles_on(1, second), settles_on(2, first)
    load(second)
    assert [answer(first)[0], answer(second)] == [2, (2, True)]


def test_a_reload_by_a_worker_that_knows_of_no_caller(folder, outside, cache, answer, settles_on):
    first, second = folder.open(cache=cache), folder.open(cache=cache)
    settles_on(2, first)
    first.close()
    outside(3)
    load(second)
    answer(second, x=[5])
    settles_on(3, second)


@pytest.fixture(params=["disk", "redis"])
def restart(request, folder, tmp_path, stack, answer):
    """Start a server, let its caller learn its callee from a new request, and then ask it."""
    options, numbers = {}, iter(range(2, 100))
    if request.param == "redis":
        from redis_servers import Server

        options = {"remote": sc.Redis(stack.enter_context(Server()).url), "secret": "s" * 16}

    def restart():
        cache = sc.Cache("1MiB", **options) if options else open_cache(tmp_path / "disk")
        with cache, sc.Repository(folder.root, cache=cache) as repo:
            answer(repo, x=[next(numbers)])
            found = answer(repo)
            assert cache.flush(DEADLINE)
        return found

    return restart


def test_a_restart_finds_the_answers_of_the_same_weights_only(folder, add_caller, restart):
    folder.add("m", scale=2, kind="onnx", config="")
    add_caller("caller", "m", CACHED + COMPLETE)
    assert [restart(), restart()] == [(2, False), (2, True)]
    folder.add("m", scale=3, kind="onnx")
    assert [restart(), restart()] == [(3, False), (3, True)]


def test_a_restart_finds_none_if_a_callees_identity_is_incomplete(outside, restart):
    assert restart() == (2, False)
    outside(3)
    assert restart() == (3, False)
