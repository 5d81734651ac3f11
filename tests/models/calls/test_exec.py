"""A Python model's calls are ordinary requests, whose errors come back in the response."""

import pytest
from waiting import DEADLINE, eventually

import servecore as sc

CACHED = "response_cache { enable: true }\n"
WAYS = ["exec", "async_exec", "thread"]
SCRIPT = """
import triton_python_backend_utils as pb

def call(x=None, **options):
    return pb.InferenceRequest(**{{"model_name": "m", "inputs": [x] if x else [], **options}})

class TritonPythonModel:
    def {method}(self, requests=None):
        {body}
"""


def add_script(folder, body, method="execute"):
    source = SCRIPT.format(method=method, body=body)
    folder.configure("caller")
    folder.write("caller/1/model.py", source + "    execute = print\n" * (method != "execute"))


@pytest.mark.parametrize("how", WAYS)
def test_a_model_calls_models_of_any_kind(folder, add_caller, add_ensemble, answer, how):
    folder.add("m", scale=2, config="")
    folder.add("graph", scale=30, kind="onnx", config="")
    add_ensemble("e", "m")
    add_caller("caller", "m graph e", how=how)
    assert answer(folder.open()) == (34, False)


def test_a_call_shares_the_callees_cache_unless_the_request_is_fresh(
    folder, add_caller, answer, cache, probe
):
    folder.add("m", scale=2, config=CACHED)
    add_caller("caller", "m", options="requested_output_names=['y']")
    repo = folder.open(cache=cache)
    assert [answer(repo), answer(repo), answer(repo, "m")] == [(2, False), (2, False), (2, True)]
    assert probe.count("infer m/1") == 1
    answer(repo, fresh=True)
    assert probe.count("infer m/1") == 2


def test_calls_share_a_batch(folder, add_caller, answer, probe):
    batching = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
    folder.add("m", scale=2, config=batching)
    add_caller("caller", "m m m", "max_batch_size: 1", how="async_exec")
    assert answer(folder.open(), x=[[1]]) == (6, False)
    assert probe.count("infer m/1") == 1


def test_a_calls_options_reach_the_callee(folder, add_caller, answer, spy):
    folder.configure("m", 'backend: "spy" version_policy { all {} }')
    folder.write("m/1/data", ""), folder.write("m/2/data", "")
    memory = "pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU, 0)"
    options = f"model_version=1, parameters={{'k': 2}}, timeout=10**9, preferred_memory={memory}"
    add_caller("caller", "m", options=options)
    assert answer(folder.open(backends={"spy": spy})) == (1, False)
    assert [(r.instance.label, r.parameters) for r in spy.requests] == [("m/1", {"k": 2})]


@pytest.mark.parametrize("how", ["exec", "async_exec"])
@pytest.mark.parametrize(
    ("callee", "options", "message"),
    [
        ("nope", "", "NOT_FOUND: there is no model named 'nope'"),
        ("m", "requested_output_names=['z']", "INVALID_ARG: .*'z'"),
        ("m", "model_version=-2", "INVALID_ARG: a version is a whole number"),
        ("m", "", "INTERNAL: .*out of luck"),
    ],
)
def test_an_error_comes_back_in_the_response(
    folder, add_caller, answer, probe, how, callee, options, message
):
    folder.add("m", config="")
    probe.fail("infer m/1")
    add_caller("caller", callee, how=how, options=options)
    with pytest.raises(sc.InferenceError, match=message):
        answer(folder.open())


@pytest.mark.parametrize("how", ["exec", "async_exec"])
def test_a_call_times_out(folder, add_caller, answer, probe, how):
    folder.add("m", config="")
    probe.pause_at("infer m/1")
    add_caller("caller", "m", how=how, options="timeout=20_000")
    with pytest.raises(sc.InferenceError, match=r"UNAVAILABLE: .*timeout"):
        answer(folder.open())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("call().exec(decoupled=True)", "decoupled=True is not supported"),
        ("call().async_exec(decoupled=True)", "decoupled=True is not supported"),
        ("requests[0].exec()", "needs a model_name"),
        ("call(model_name=3).exec()", "model_name must be a str, not int"),
        ("call(inputs=[1]).exec()", "must all be Tensors"),
        ("call(inputs=requests[0].inputs() * 2).exec()", "have the same name"),
        ("call(timeout=-1).exec()", "whole number of microseconds"),
    ],
)
def test_misuse_raises_in_the_model(folder, answer, body, message):
    add_script(folder, body)
    with pytest.raises(sc.InferenceError, match=f"TritonModelException: .*{message}"):
        answer(folder.open())


def test_initialize_and_finalize_may_not_call(folder, caplog):
    folder.add("m", config="")
    add_script(folder, "call().exec()", "initialize")
    repo = folder.open()
    assert "only while its execute is running" in repo.failures()["caller"]
    add_script(folder, "call().exec()", "finalize")
    repo.load("caller").result(DEADLINE)
    caplog.clear()
    repo.unload("caller").result(DEADLINE)
    assert "only while its execute is running" in caplog.text


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("path", ["caller", "other caller", "e caller"])
def test_a_cycle_is_an_error(folder, add_caller, add_ensemble, answer, cache, threads, how, path):
    add_caller("caller", path.split()[0], CACHED, how=how)
    add_caller("other", "caller", CACHED, how=how)
    add_ensemble("e", "caller", CACHED)
    repo = folder.open(cache=cache)
    error = threads.start(answer, repo).exception()
    cycle = "'other' -> 'caller' -> 'other'" if "other" in path else None
    assert (cycle or " -> ".join(map(repr, ["caller", *path.split()]))) in str(error)
    assert "form a cycle" in str(error)
    assert answer(repo, parameters={"caller": ""}) == (0, False)


def test_two_requests_that_need_each_others_instance_do_not_deadlock(
    folder, add_caller, answer, probe, threads
):
    add_caller("a", ""), add_caller("b", "")
    repo = folder.open()
    pauses = [probe.pause_at(f"infer {name}") for name in "ab"]
    calls = [threads.start(answer, repo, x, parameters={x: y}) for x, y in ("ab", "ba")]
    for pause in pauses:
        pause.wait_until_reached()
    probe.resume_all()
    assert any("form a cycle" in str(error) for error in [call.exception() for call in calls])
    assert [answer(repo, x, parameters={x: y}) for x, y in ("ab", "ba")] == [(0, False)] * 2


def test_a_version_may_call_another_version_of_its_model(folder, add_caller, answer):
    folder.add("caller", scale=5)
    add_caller(
        "caller", "caller", "version_policy { all {} }", options="model_version=1", version=2
    )
    assert answer(folder.open()) == (5, False)


def test_an_unload_waits_for_a_call(folder, add_caller, answer, probe, threads):
    folder.add("m", scale=2, config="")
    add_caller("caller", "m")
    repo, pause = folder.open(), probe.pause_at("infer m/1")
    call = threads.start(answer, repo)
    pause.wait_until_reached()
    unloads = [repo.unload("m"), repo.unload("caller")]
    eventually(lambda: repo.state("m") is sc.ModelState.UNLOADING)
    assert probe.seen("close") == []
    pause.resume()
    assert call.result() == (2, False)
    assert [unload.result(DEADLINE) for unload in unloads] == [None, None]


def test_a_caller_in_flight_at_close_still_reaches_its_callees(
    folder, add_caller, add_ensemble, answer, probe, threads
):
    folder.add("m", scale=2, config="")
    add_ensemble("e", "m"), add_caller("middle", "e"), add_caller("caller", "middle")
    repo = folder.open()
    answer(repo)
    pause = probe.pause_at("infer caller")
    call = threads.start(answer, repo)
    pause.wait_until_reached()
    closing = threads.start(repo.close)
    eventually(lambda: repo.stopped)
    pause.resume()
    assert (call.result(), closing.result()) == ((2, False), None)
    assert probe.seen("close") == ["close m/1"]
