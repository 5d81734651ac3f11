"""`servecore.cache_rows`: each row is cached alone, and only missed rows run."""

import asyncio

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc


def parameter(name, value):
    return f'parameters {{ key: "servecore.{name}" value {{ string_value: "{value}" }} }} '


ROWS = parameter("cache_rows", "true")


def test_only_the_distinct_missed_rows_run(batched, assert_same):
    repo = batched.open(ROWS)
    assert batched.infer(1, 2, 1) == [2, 4, 2]
    assert not repo.infer("m", batched.inputs(3, 2)).cached
    hit = repo.infer("m", batched.inputs(2, 3, 1, 3))
    assert hit.cached
    assert_same(dict(hit), {"y": np.float32([[4], [6], [2], [6]])})
    assert batched.batches() == [[[1, 2]], [[3]]]
    stats = repo.stats()["m", 1]
    assert (stats.hits, stats.misses, stats.inferences) == (1, 2, 3)


def test_concurrent_requests_queue_each_row_once(batched):
    batched.open(ROWS + "dynamic_batching {}")
    pause = batched.occupy()
    calls = batched.queue(0, 1, 2), batched.queue(2, 3)
    pause.resume()
    assert [call.result() for call in calls] == [[0, 2, 4], [4, 6]]
    assert batched.batches() == [[[0]], [[1, 2], [3]]]


def test_a_row_belongs_to_its_parameters_shape_and_version(batched, cache):
    repo = batched.open(ROWS)
    batched.infer(1)
    batched.infer(1, parameters={"k": 1})
    batched.infer(1, width=2)
    batched.infer(1, fresh=True)
    cache.invalidate("m", 1)
    batched.infer(1)
    repo.load("m").result(DEADLINE)
    batched.infer(1)
    batched.infer(1)
    assert len(batched.batches()) == 6


def test_cached_rows_do_not_make_an_invalid_request_valid(batched):
    batched.open(ROWS)
    batched.infer(1)
    with pytest.raises(sc.InvalidRequest, match="max_batch_size"):
        batched.infer(1, 1, 1, 1, 1)
    with pytest.raises(sc.InvalidRequest, match="no output"):
        batched.infer(1, outputs=["z"])


def test_strings_are_rows_too(serve_spied, spy, cache):
    spy.respond = lambda inputs: {"y": inputs["x"] + b"!"}
    signature = 'input { name: "x" data_type: TYPE_STRING dims: 1 }'
    repo = serve_spied(f"max_batch_size: 4 {ROWS}", signature=signature, cache=cache)
    repo.infer("m", {"x": np.array([["a"], ["long"]])})
    answer = repo.infer("m", {"x": np.array([[b"b"], [b"a"]], object)})["y"]
    assert (answer.dtype, answer.tolist()) == (object, [[b"b!"], [b"a!"]])
    assert spy.requests[1].inputs["x"].tolist() == [[b"b"]]


def test_outputs_that_depend_on_the_batch_are_refused(serve_spied, spy, cache):
    spy.respond = lambda inputs: {"y": np.zeros((len(inputs["x"]),) * 2, np.float32)}
    repo = serve_spied(f"max_batch_size: 4 {ROWS}", cache=cache)
    repo.infer("m", {"x": np.float32([[1], [2]])})
    with pytest.raises(sc.InferenceError, match=r"cannot have servecore\.cache_rows"):
        repo.infer("m", {"x": np.float32([[1], [3]])})


@pytest.mark.parametrize("where", ["ensemble", "member"])
def test_in_an_ensemble_only_missed_rows_reach_the_member(batched, folder, where):
    step = """step { model_name: "m" input_map { key: "x" value: "x" }
        output_map { key: "y" value: "y" } }"""
    config = f'platform: "ensemble" max_batch_size: 4 ensemble_scheduling {{ {step} }} '
    folder.configure("e", config + ROWS * (where == "ensemble"))
    folder.write("e/1/empty", "")
    repo = batched.open(ROWS * (where == "member"))
    assert batched.infer(1, 2, name="e") == [2, 4]
    assert asyncio.run(repo.ainfer("e", batched.inputs(2, 3)))["y"].tolist() == [[4], [6]]
    assert batched.batches() == [[[1, 2]], [[3]]]
    repo.load("m").result(DEADLINE)
    assert (batched.infer(1, name="e"), len(batched.batches())) == ([2], 3)


def test_rows_whose_caller_left_while_they_ran_are_kept(batched, probe):
    repo, pause = batched.open(ROWS), probe.pause_at("infer m")

    async def main():
        leaving = asyncio.create_task(repo.ainfer("m", batched.inputs(1, 2)))
        await asyncio.to_thread(pause.wait_until_reached)
        leaving.cancel()

    asyncio.run(main())
    retry = batched.queue(2, 1)
    pause.resume()
    assert (retry.result(), batched.batches()) == ([4, 2], [[[1, 2]]])


@pytest.mark.filterwarnings("ignore::servecore.ConfigWarning")
@pytest.mark.parametrize(("identity", "runs"), [(parameter("depends_on", ""), 1), ("", 2)])
def test_only_a_complete_identitys_rows_survive_a_restart(batched, tmp_path, identity, runs):
    for numbers in (1, 2), (2,):
        with sc.Cache("8MiB", disk=sc.Disk(tmp_path / "disk", size="32MiB")) as cache:
            repo = batched.open(ROWS + identity, cache=cache)
            assert batched.infer(*numbers)[-1] == 4
            eventually(lambda repo=repo: not repo.inflight())
    assert len(batched.batches()) == runs


@pytest.mark.parametrize(
    ("config", "named"),
    [(ROWS, "max_batch_size"), ("max_batch_size: 1 " + parameter("cache_rows", "yes"), "'yes'")],
)
def test_a_config_that_cannot_have_rows_fails_to_load(open_spied, load_error, cache, config, named):
    assert named in load_error(open_spied(config, cache=cache))
