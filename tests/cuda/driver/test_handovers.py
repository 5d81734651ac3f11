"""Tensors that outlive the stream that was current when they were made.

Queued work runs only when its own stream is waited for, so a read on any other finds garbage.
"""

import asyncio
import contextlib
import sys
import threading
import types

import cupy
import numpy as np
import pytest
from cupy import Stream
from samples import KIB, assert_holds, on_device, random_array
from waiting import DEADLINE

import servecore as sc

X = random_array((2, 2 * KIB))

CONFIG = """
backend: "python"
max_batch_size: 8
input { name: "x" data_type: TYPE_UINT8 dims: -1 }
output { name: "y" data_type: TYPE_UINT8 dims: -1 }
parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
"""
CACHED = "response_cache { enable: true }\n"
BY_ROWS = CACHED + 'parameters { key: "servecore.cache_rows" value { string_value: "true" } }'

MODEL = """
import cupy, numpy as np, triton_python_backend_utils as pb
from model_hooks import hooks

class TritonPythonModel:
    def initialize(self, args):
        self.own, self.weights = cupy.Stream(), cupy.asarray(np.uint8([[2, 3, 4, 5]]))

    {kind} execute(self, requests):
        x = requests[0].inputs()[0]._array  # the fake CuPy has no from_dlpack
        hooks.on_execute()
        {body}
        return [pb.InferenceResponse([y])]
"""
FLIP = 'y = pb.Tensor.from_dlpack("y", x[:, ::-1].copy())'
FLIP_ON_OWN = f"with self.own: {FLIP}"
CALL = 'pb.InferenceRequest(model_name="flip", inputs=[pb.Tensor("x", x.copy())])'


@pytest.fixture
def hooks(monkeypatch):
    hooks = types.SimpleNamespace(on_execute=lambda: None)
    monkeypatch.setitem(sys.modules, "model_hooks", types.SimpleNamespace(hooks=hooks))
    return hooks


@pytest.fixture
def add_model(tmp_path, hooks):
    def add_model(name, body=FLIP, config="", kind="def"):
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(CONFIG + config)
        (tmp_path / name / "1/model.py").write_text(MODEL.format(kind=kind, body=body))

    return add_model


@types.coroutine
def resumed_on(coroutine, first, later):
    """Start a coroutine on one stream, and resume it as if another task had set `later`."""
    stream = first
    while True:
        with stream:
            try:
                awaited = coroutine.send(None)
            except StopIteration as stop:
                return stop.value
        stream = later
        yield awaited


@pytest.mark.parametrize("config", ["", CACHED, BY_ROWS], ids=["uncached", "cached", "rows"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_model_computes_under_its_own_stream(each_cache, add_model, tmp_path, kind, config):
    add_model("m", FLIP_ON_OWN, config, kind)
    with sc.Repository(tmp_path, cache=each_cache) as repo:
        for cached in False, bool(config):
            with Stream():
                outputs = repo.infer("m", {"x": cupy.asarray(X)})
                assert outputs.cached is cached
                assert_holds(outputs["y"], X[:, ::-1])


def test_weights_are_complete_before_a_request_on_another_stream(add_model, tmp_path):
    add_model("m", 'y = pb.Tensor("y", self.weights.get())')
    with sc.Repository(tmp_path) as repo, Stream():
        assert repo.infer("m", {"x": X[:1]})["y"].tolist() == [[2, 3, 4, 5]]


@pytest.mark.parametrize("config", ["", CACHED], ids=["uncached", "cached"])
@pytest.mark.parametrize(("method", "answer"), [("exec", "call"), ("async_exec", "(await call)")])
def test_a_model_calls_another_under_its_own_stream(
    each_cache, add_model, tmp_path, method, answer, config
):
    body = f"with self.own: call = {CALL}.{method}()\n        (y,) = {answer}.output_tensors()"
    add_model("m", body, kind="async def")
    add_model("flip", config=config)
    with sc.Repository(tmp_path, cache=each_cache) as repo:
        for _ in range(2):
            assert_holds(repo.infer("m", {"x": cupy.asarray(X)})["y"], X[:, ::-1])


def test_an_ensemble_stays_on_the_stream_of_its_call(each_cache, add_model, hooks, tmp_path):
    step = """step {{ model_name: "{}" model_version: -1
        input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}"""
    steps = [("plain", "x", "a"), ("cached", "a", "b"), ("plain", "b", "y")]
    add_model("plain")
    add_model("cached", config=CACHED)
    (tmp_path / "e/1").mkdir(parents=True)
    (tmp_path / "e/config.pbtxt").write_text(
        "\n".join(['platform: "ensemble"', *CONFIG.splitlines()[2:5]])
        + f"ensemble_scheduling {{ {' '.join(step.format(*each) for each in steps)} }}"
    )
    seen, first = set(), Stream()
    hooks.on_execute = lambda: seen.add(cupy.cuda.get_current_stream())

    async def ask(repo):
        return await resumed_on(repo.ainfer("e", {"x": on_device(X)}), first, Stream())

    with sc.Repository(tmp_path, cache=each_cache) as repo:
        for _ in range(2):
            assert_holds(asyncio.run(ask(repo))["y"], X[:, ::-1])
    assert seen == {first}


@pytest.mark.parametrize("config", [CACHED, BY_ROWS], ids=["whole", "rows"])
def test_an_answer_stored_after_its_caller_left_reaches_a_queued_request(
    each_cache, add_model, hooks, tmp_path, config
):
    add_model("m", config=config)
    running, proceed = threading.Event(), threading.Event()
    hooks.on_execute = lambda: (running.set(), proceed.wait(DEADLINE))

    async def leave_and_ask_again(repo):
        with Stream():
            leaving = asyncio.create_task(repo.ainfer("m", {"x": cupy.asarray(X)}))
            await asyncio.to_thread(running.wait, DEADLINE)
            leaving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await leaving
        with Stream() as own:
            asking = asyncio.create_task(repo.ainfer("m", {"x": cupy.asarray(X)}))
            await asyncio.sleep(0)
            proceed.set()
            outputs = await asking
            assert (outputs.cached, outputs["y"]._memory.stream) == (True, own)
            assert_holds(outputs["y"], X[:, ::-1])

    with sc.Repository(tmp_path, cache=each_cache) as repo:
        asyncio.run(leave_and_ask_again(repo))


@pytest.mark.parametrize("options", [{}, {"key": lambda x, ids: ids}], ids=["hashed", "key="])
def test_callers_on_different_streams_share_a_batch(each_cache, threads, options):
    sizes = []

    @each_cache.memoize_rows(
        "x", "ids", batch=sc.Batching(max_size=4, max_wait=DEADLINE), **options
    )
    def flip(x, ids):
        sizes.append(len(x))
        return x[:, ::-1].copy()

    def ask(seed):
        host = random_array(X.shape, seed=seed)
        with Stream() as own:
            answer = flip(cupy.asarray(host), [(seed, 0), (seed, 1)])
            assert answer._memory.stream is own  # or its memory could be reused while it is read
            assert_holds(answer, host[:, ::-1])

    threads.map(ask, [1, 2])
    assert sizes == [4]


def test_an_async_batch_waits_for_its_callers_stream(each_cache):
    @each_cache.memoize_rows("ids", ignore=["table"], batch=sc.Batching())
    async def rows_of(ids, table):
        return table[np.array(ids)]

    async def ask(own):
        with own:
            table = cupy.asarray(X)
        return await resumed_on(rows_of([1, 0], table), own, own)

    answer = asyncio.run(ask(own := Stream()))
    with own:
        assert_holds(answer, X[::-1])


@pytest.mark.parametrize("batch", [None, sc.Batching()], ids=["direct", "batched"])
def test_the_missed_rows_are_complete_for_a_function_with_its_own_stream(each_cache, batch):
    @each_cache.memoize_rows("x", batch=batch)
    def download(x):
        with Stream():
            return x.get()

    download(on_device(X[:1]))
    assert np.array_equal(download(on_device(X)), X)


@pytest.mark.parametrize("audit", [0, 1])
def test_a_generators_items_may_each_be_read_on_another_stream(each_cache, audit):
    @each_cache.memoize(audit=audit)
    def rows():
        table = cupy.asarray(X)
        yield "first"  # with the write of `table` still queued
        yield table[0].copy()
        yield table[1].copy()

    for _ in range(2):
        items = rows()
        with Stream():
            assert next(items) == "first"
        for row in X:
            with Stream() as own:
                item = next(items)
                assert item._memory.stream is own
                assert_holds(item, row)
        assert list(items) == []
    assert rows.cache_info().hits == 1


@pytest.mark.parametrize("in_task", [False, True])
@pytest.mark.parametrize("by_rows", [False, True])
def test_the_disk_gets_and_gives_complete_tensors(tmp_path, by_rows, in_task):
    def flip(x):
        calls.append(None)
        return x[:, ::-1].copy()

    async def async_flip(x):
        return flip(x)

    calls = []
    for _ in range(2):
        with sc.Cache("1MiB", disk=sc.Disk(tmp_path, size="8MiB")) as cache:
            memoize = cache.memoize_rows("x", version=1) if by_rows else cache.memoize(version=1)
            with Stream():
                answer = memoize(async_flip if in_task else flip)(cupy.asarray(X))
                assert_holds(asyncio.run(answer) if in_task else answer, X[:, ::-1])
    assert len(calls) == 1
