"""Requests that run out of time, are cancelled or are interrupted, and instances that hang."""

import asyncio
import itertools

import numpy as np
import pytest
from interrupts import interrupted_everywhere
from waiting import DEADLINE, eventually

import servecore as sc

CACHED = "response_cache { enable: true } "
ROWS = 'parameters { key: "servecore.cache_rows" value { string_value: "true" } } '
CONFIGS = {"plain": "", "cached": CACHED, "batched": CACHED + "dynamic_batching {}", "rows": ROWS}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture(params=["infer", "ainfer", "handle"])
def call(request, batched):
    def call(*numbers, **options):
        inputs, repo = batched.inputs(*numbers), batched.repo
        if request.param == "handle":
            with repo.acquire("m") as handle:
                return handle.infer(inputs, **options)
        answer = getattr(repo, request.param)("m", inputs, **options)
        return asyncio.run(answer) if request.param == "ainfer" else answer

    return call


@every_config
def test_a_request_that_is_past_its_deadline_does_not_run(batched, call, config):
    repo = batched.open(config)
    pause = batched.occupy()
    with pytest.raises(sc.DeadlineExceeded, match="model 'm'"):
        call(1, timeout=0.01)
    assert batched.pending() == 0
    pause.resume()
    assert call(2, timeout=DEADLINE)["y"].item() == 4
    assert batched.batches() == [[[0]], [[2]]]
    assert repo.stats()["m", 1].failures["REJECTED"] == 1


@pytest.mark.parametrize("config", [CACHED, ROWS])
def test_one_who_waits_for_an_equal_request_has_a_deadline_too(batched, call, config):
    batched.open(config)
    batched.occupy()
    with pytest.raises(sc.DeadlineExceeded):
        call(0, timeout=0.01)


def test_a_hit_needs_no_time(batched, call):
    batched.open(CACHED)
    with pytest.raises(TimeoutError):
        call(1, timeout=0)
    call(1)
    assert (call(1, timeout=0).cached, len(batched.batches())) == (True, 1)


@pytest.mark.parametrize("options", [{"timeout": -1}, {"timeout": "1"}, {"priority": 1.5}])
def test_a_bad_timeout_or_priority_is_named(batched, call, options):
    batched.open("")
    with pytest.raises(sc.InvalidRequest, match=next(iter(options))):
        call(1, **options)


@pytest.mark.parametrize("config", [CACHED, ROWS])
def test_a_late_requests_error_is_not_passed_to_one_who_waits_for_it(batched, threads, config):
    batched.open(config)
    pause = batched.occupy()
    hasty = threads.start(batched.infer, 1, timeout=0.2)
    threads.settle()
    patient = threads.start(batched.infer, 1)
    assert isinstance(hasty.exception(), sc.DeadlineExceeded)
    pause.resume()
    assert (patient.result(), batched.batches()) == ([2], [[[0]], [[1]]])


def test_one_who_takes_over_keeps_its_place_in_the_queue(batched):
    repo = batched.open(CACHED)
    pause = batched.occupy()

    async def main():
        tasks = [asyncio.create_task(repo.ainfer("m", batched.inputs(n))) for n in (1, 1, 2, 3)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        tasks[3].cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        pause.resume()
        await asyncio.gather(*tasks[1:3])

    asyncio.run(main())
    assert batched.batches() == [[[0]], [[1]], [[2]]]


def test_an_answer_whose_caller_has_left_is_kept_and_holds_its_version(batched, probe):
    repo, pause = batched.open(CACHED), probe.pause_at("infer m")

    async def main():
        leaving = asyncio.create_task(repo.ainfer("m", batched.inputs(1)))
        await asyncio.to_thread(pause.wait_until_reached)
        leaving.cancel()

    asyncio.run(main())
    assert repo.inflight() == {("m", 1): 1}
    retry = batched.queue(1)
    pause.resume()
    assert (retry.result(), batched.batches()) == ([2], [[[1]]])
    eventually(lambda: repo.inflight() == {})


def test_requests_that_share_an_execution_take_one_place(batched):
    repo = batched.open(CACHED + "dynamic_batching { default_queue_policy { max_queue_size: 2 } }")
    pause = batched.occupy()

    async def main():
        numbers = [1] * 50 + [2]
        calls = [repo.ainfer("m", batched.inputs(n), queue_limit=2) for n in numbers]
        answers = asyncio.gather(*calls)
        await asyncio.sleep(0)
        assert batched.pending() == 2
        pause.resume()
        assert [outputs["y"].item() for outputs in await answers] == [2 * n for n in numbers]

    asyncio.run(main())


@every_config
@pytest.mark.parametrize("is_async", [False, True])
def test_a_queued_request_has_its_own_inputs(batched, threads, config, is_async):
    repo, inputs = batched.open(config), batched.inputs(1)
    pause = batched.occupy()
    infer = (lambda *args: asyncio.run(repo.ainfer(*args))) if is_async else repo.infer
    call = threads.start(infer, "m", inputs)
    eventually(lambda: batched.pending() == 1)
    inputs["x"][:] = 5
    pause.resume()
    assert (call.result()["y"].item(), batched.infer(1)) == (2, [2])


@every_config
def test_an_interrupt_anywhere_loses_no_instance_and_no_hold(batched, threads, config):
    repo, numbers = batched.open(config), itertools.count(100)
    inputs = batched.inputs(next(numbers))
    batched.infer(1)
    for _ in interrupted_everywhere(lambda: repo.infer("m", inputs)):
        assert (repo.inflight(), batched.pending()) == ({}, 0)
        np.testing.assert_array_equal(
            threads.start(repo.infer, "m", inputs).result()["y"], 2 * inputs["x"]
        )
        inputs["x"][:] = next(numbers)
    repo.unload("m").result(DEADLINE)


LIMIT = 'parameters { key: "servecore.max_execution_seconds" value { string_value: "%s" } }'


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ("", {"max_execution_seconds": 0.02}),
        (LIMIT % 0.02, {"max_execution_seconds": 1e6}),
        (LIMIT % 0.02, {"host_policies": {"cpu": {"cpu_cores": 0}}}),
    ],
)
def test_a_hung_instance_makes_its_version_not_ready(batched, caplog, config, options):
    repo = batched.open(config, **options)
    pause = batched.occupy()
    eventually(lambda: repo.state("m") is sc.ModelState.UNAVAILABLE)
    assert "instance 'm_0_0' has been running" in repo.states("m")[1].reason
    eventually(lambda: "in block" in caplog.text)
    assert 'model.py", line 13, in execute' in caplog.text
    pause.resume()
    eventually(lambda: repo.state("m") is sc.ModelState.READY)


def test_the_log_shows_where_an_async_model_waits(folder, probe, threads, caplog):
    source = """import asyncio
from model_probe import probe

async def poll():
    while not probe.events:
        await asyncio.sleep(0.01)

class TritonPythonModel:
    async def execute(self, requests):
        await poll()
"""
    folder.write("m/1/model.py", source)
    repo = folder.open(max_execution_seconds=0.02)
    call = threads.start(repo.infer, "m", {"x": np.ones(1)})
    eventually(lambda: "in execute" in caplog.text and "in poll" in caplog.text)
    probe("go on")
    assert isinstance(call.exception(), sc.InferenceError)


def test_a_bad_limit_is_named(folder, open_spied, load_error):
    assert "'soon'" in load_error(open_spied(LIMIT % "soon"))
    with pytest.raises(ValueError, match="max_execution_seconds"):
        folder.open(max_execution_seconds=0)
