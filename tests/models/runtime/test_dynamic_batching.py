"""`dynamic_batching`, field by field."""

import asyncio

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.models.repository.repository import dispatcher_of
from servecore.models.runtime.request import Schedule

FOR_EVER = "max_queue_delay_microseconds: 1000000000"
LEVELS = "priority_levels: 3 default_priority_level: 2"


def batching(fields=""):
    return f"dynamic_batching {{ {fields} }} "


def results(*calls):
    return [call.result() for call in calls]


def test_execute_gets_the_requests_that_came_while_it_was_busy(batched):
    batched.open(batching())
    pause = batched.occupy()
    calls = batched.queue(1), batched.queue(2, 3, parameters={"k": 1}), batched.queue(4, 5)
    pause.resume()
    assert results(*calls) == [[2], [4, 6], [8, 10]]
    assert batched.batches() == [[[0]], [[1], [2, 3]], [[4, 5]]]
    stats = batched.repo.stats()["m", 1]
    assert (stats.successes, stats.executions, stats.inferences, stats.pending) == (4, 3, 6, 0)
    assert {size: count for size, (count, _) in stats.batches.items()} == {1: 1, 2: 1, 3: 1}


def test_without_the_field_requests_run_one_by_one(batched):
    batched.open("")
    pause = batched.occupy()
    calls = batched.queue(1), batched.queue(2)
    pause.resume()
    assert (results(*calls), batched.batches()) == ([[2], [4]], [[[0]], [[1]], [[2]]])


def test_threads_and_tasks_share_a_batch(batched):
    repo = batched.open(batching(FOR_EVER))
    blocking = batched.queue(1)

    async def main():
        return await asyncio.gather(*(repo.ainfer("m", batched.inputs(n)) for n in (2, 3, 4)))

    assert [outputs["y"].item() for outputs in asyncio.run(main())] == [4, 6, 8]
    assert (blocking.result(), batched.batches()) == ([2], [[[1], [2], [3], [4]]])


def test_a_lone_request_runs_after_the_delay(batched):
    repo = batched.open(batching("max_queue_delay_microseconds: 20000"))
    assert batched.infer(1) == [2]
    assert asyncio.run(repo.ainfer("m", batched.inputs(2)))["y"].item() == 4
    assert repo.stats()["m", 1].queue_ns >= 38_000_000


def test_a_preferred_size_does_not_wait(batched):
    batched.open(batching(f"preferred_batch_size: [2] {FOR_EVER}"))
    first = batched.queue(1)
    assert (batched.infer(2), first.result()) == ([4], [2])
    assert batched.batches() == [[[1], [2]]]


def test_requests_of_other_shapes_run_apart(batched):
    batched.open(batching())
    pause = batched.occupy()
    calls = batched.queue(1), batched.queue(2, width=3), batched.queue(3)
    pause.resume()
    assert (results(*calls), batched.batches()[1:]) == ([[2], [4], [6]], [[[1], [3]], [[2]]])


@pytest.mark.parametrize(("bad", "message"), [(13, "KeyError"), (14, "fourteen")])
def test_a_bad_request_fails_alone(batched, bad, message):
    batched.open(batching(FOR_EVER))
    first, failing, third = batched.queue(1), batched.queue(bad), batched.queue(2)
    assert (batched.infer(3), first.result(), third.result()) == ([6], [2], [4])
    with pytest.raises(sc.InferenceError, match=message):
        failing.result()


def test_another_backend_gets_one_joined_request(serve_spied, spy, threads):
    repo = serve_spied(f"max_batch_size: 3 {batching(FOR_EVER)}")
    calls = [(np.float32([[n]] * n), {"k": k}) for k in (1, True) for n in (1, 2)]
    answers = threads.map(lambda call: repo.infer("m", {"x": call[0]}, parameters=call[1]), calls)
    assert [answer["y"].tolist() for answer in answers] == [x.tolist() for x, _ in calls]
    assert all(answer["y"].base is None for answer in answers)
    seen = sorted((r.inputs["x"].shape, repr(r.parameters)) for r in spy.requests)
    assert seen == [((3, 1), "{'k': 1}"), ((3, 1), "{'k': True}")]


def test_a_joined_output_with_too_few_rows_is_given_to_nobody(serve_spied, spy, threads):
    spy.respond = lambda inputs: {"y": inputs["x"][:1].copy()}
    repo = serve_spied(f"max_batch_size: 2 {batching(FOR_EVER)}")
    answers = threads.map(lambda n: repo.infer("m", {"x": np.float32([[n]])})["y"].item(), (1, 2))
    assert answers == [1, 2]


def test_auto_complete_config_may_turn_it_on(folder):
    source = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def execute(self, requests): ...
"""
    folder.write("m/1/model.py", source)
    assert folder.open().config("m")["dynamic_batching"] == {}


def test_higher_priorities_run_first(batched):
    batched.open(batching(LEVELS))
    pause = batched.occupy()
    priorities = 3, 0, 99, 1
    calls = [batched.queue(n, n, n, priority=p) for n, p in enumerate(priorities, 1)]
    pause.resume()
    results(*calls)
    assert [batch[0][0] for batch in batched.batches()] == [0, 4, 2, 3, 1]


def test_max_queue_size_is_for_each_priority(batched):
    policies = """default_queue_policy { max_queue_size: 1 }
        priority_queue_policy { key: 1 value { max_queue_size: 2 } }"""
    repo = batched.open(batching(f"{LEVELS} {policies}"))
    pause = batched.occupy()
    calls = batched.queue(1), batched.queue(2, priority=1), batched.queue(3, priority=1)
    for priority in 1, 2:
        with pytest.raises(sc.QueueFull):
            batched.infer(4, priority=priority)
    pause.resume()
    assert results(*calls) == [[2], [4], [6]]
    assert repo.stats()["m", 1].failures["REJECTED"] == 2


def test_a_policys_timeout_rejects_only_a_request_that_has_not_started(batched):
    policy = "priority_queue_policy { key: 1 value { default_timeout_microseconds: 20000 } }"
    batched.open(batching(f"{LEVELS} {policy}"))
    pause = batched.occupy()
    with pytest.raises(sc.DeadlineExceeded):
        batched.infer(1, priority=1)
    pause.resume()
    assert (batched.infer(2), batched.batches()) == ([4], [[[0]], [[2]]])


def test_delay_puts_a_late_request_behind_the_others(batched, threads):
    policy = "default_queue_policy { timeout_action: DELAY allow_timeout_override: true }"
    dispatcher = dispatcher_of(batched.open(batching(policy)))
    pause = batched.occupy()
    request = dispatcher.look_up("m", None, batched.inputs(1, 1, 1), None, None, False)
    late = threads.start(dispatcher.run, request, None, Schedule(timeout_us=1))
    eventually(lambda: batched.pending() == 1)
    prompt = batched.queue(2, 2, 2)
    pause.resume()
    assert (late.result()["y"][0].item(), prompt.result()) == (2, [4, 4, 4])
    assert [batch[0][0] for batch in batched.batches()] == [0, 2, 1]


@pytest.mark.parametrize("preserves", [False, True])
def test_preserve_ordering_holds_back_an_answer_that_overtakes(batched, threads, preserves):
    fields = f"preserve_ordering: {str(preserves).lower()}"
    repo = batched.open(batching(fields) + "instance_group { count: 2 }")
    pause = batched.occupy()
    second = threads.start(batched.infer, 1)
    eventually(lambda: repo.stats()["m", 1].executions == 1)
    threads.settle()
    assert second.done() is not preserves
    pause.resume()
    assert second.result() == [2]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ("preferred_batch_size: [2, 5]", "preferred_batch_size"),
        ("priority_levels: 2", "default_priority_level"),
        ("priority_queue_policy { key: 1 value {} }", "priority_queue_policy"),
        (f"{LEVELS} preserve_ordering: true", "preserve_ordering"),
    ],
)
def test_a_field_that_contradicts_the_others_is_named(batched, fields, named):
    with pytest.warns(sc.ConfigWarning, match=f"dynamic_batching.{named}"):
        batched.open(batching(fields))
    assert batched.infer(1) == [2]


def test_a_swap_lets_a_waiting_batch_finish_on_the_old_version(batched):
    repo = batched.open(batching())
    pause = batched.occupy()
    calls = batched.queue(1), batched.queue(2)
    unloaded = repo.unload("m")
    eventually(lambda: repo.state("m") is sc.ModelState.UNLOADING)
    pause.resume()
    unloaded.result(DEADLINE)
    assert results(*calls) == [[2], [4]]


def test_the_steps_of_more_requests_than_a_pool_has_threads_are_batched(batched, folder):
    step = """step { model_name: "%s" input_map { key: "x" value: "%s" }
        output_map { key: "y" value: "%s" } }"""
    steps = step % ("wide", "x", "t") + step % ("m", "t", "y")
    folder.configure(
        "e", f'platform: "ensemble" max_batch_size: 1 ensemble_scheduling {{ {steps} }}'
    )
    folder.write("e/1/empty", "")
    batched.add("wide", "")
    folder.configure("wide", f"max_batch_size: 40 {batching(FOR_EVER)}")
    repo = batched.open(batching(FOR_EVER))

    async def main():
        return await asyncio.gather(*(repo.ainfer("e", batched.inputs(n)) for n in range(20, 60)))

    assert [outputs["y"].item() for outputs in asyncio.run(main())] == list(range(80, 240, 4))
    assert list(map(len, batched.batches("wide"))) == [40]
    assert list(map(len, batched.batches())) == [4] * 10


def test_an_urgent_request_does_not_wait_for_an_equal_one_of_lower_priority(batched):
    batched.open(batching(LEVELS) + "response_cache { enable: true }")
    pause = batched.occupy()
    calls = [batched.queue(n, n, n) for n in (1, 2)] + [batched.queue(2, 2, 2, priority=1)]
    pause.resume()
    assert [rows[0] for rows in results(*calls)] == [2, 4, 4]
    assert [batch[0][0] for batch in batched.batches()] == [0, 2, 1]


def test_a_policys_timeout_applies_to_one_who_waits_for_an_equal_request(batched):
    policy = "priority_queue_policy { key: 3 value { default_timeout_microseconds: 20000 } }"
    batched.open(batching(f"{LEVELS} {policy}") + "response_cache { enable: true }")
    batched.occupy()
    batched.queue(1)
    with pytest.raises(sc.DeadlineExceeded):
        batched.infer(1, priority=3)


def test_an_answer_that_was_held_back_is_kept_when_its_caller_leaves(batched):
    config = "instance_group { count: 2 } response_cache { enable: true }"
    repo = batched.open(batching("preserve_ordering: true") + config)
    batched.occupy()

    async def main():
        leaving = asyncio.create_task(repo.ainfer("m", batched.inputs(1)))
        await asyncio.to_thread(eventually, lambda: repo.stats()["m", 1].executions == 1)
        leaving.cancel()

    asyncio.run(main())
    assert repo.infer("m", batched.inputs(1), timeout=0).cached
