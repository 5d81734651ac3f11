"""Tensors that outlive the stream that was current when they were made."""

import asyncio
import sys
import types

import pytest
from waiting import DEADLINE

import servecore as sc

CONFIG = """
backend: "python"
response_cache { enable: true }
parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }
"""
MODEL_PY = """
import triton_python_backend_utils as pb
from model_hooks import compute

class TritonPythonModel:
    {kind} execute(self, requests):
        return [pb.InferenceResponse([compute(pb, requests[0].inputs()[0])])]
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_model_computes_under_its_own_stream(
    cache, stream_library, tmp_path, monkeypatch, random_array, assert_same, kind
):
    library, own = stream_library, stream_library.stream()

    def compute(pb, x):
        with library.on(own):
            given = library.from_dlpack(x)
            library.delay()
            return pb.Tensor.from_dlpack("y", given + 1)

    monkeypatch.setitem(sys.modules, "model_hooks", types.SimpleNamespace(compute=compute))
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/config.pbtxt").write_text(CONFIG)
    (tmp_path / "m/1/model.py").write_text(MODEL_PY.format(kind=kind))
    with sc.Repository(tmp_path, cache=cache) as repo:
        # Loading kernels may wait for the whole device, so only the second input could show a race.
        for x in random_array(5000), random_array(5000):
            for cached in False, True:
                outputs = repo.infer("m", {"x": library.upload(x)})
                assert outputs.cached is cached
                assert_same(library.download(outputs["y"]), x + 1)


def test_callers_on_different_streams_share_a_batch(
    cache, stream_library, threads, random_array, assert_same
):
    library, sizes = stream_library, []
    batch = sc.Batching(max_size=4, max_wait=DEADLINE)

    @cache.memoize_rows("x", "ids", key=lambda x, ids: ids, batch=batch)
    def double(x, ids):
        sizes.append(len(x))
        library.delay()
        return x + x

    def ask(host):
        with library.on(library.stream()):
            source = library.upload(host)
            library.delay()
            answer = double(source + 1, [row.tobytes() for row in host])
            assert_same(library.download(answer), 2 * host + 2)

    for _ in range(2):
        threads.map(ask, [random_array(2, 5000), random_array(2, 5000)])
    assert sizes == [4, 4]


def test_a_replayed_item_is_ready_on_the_stream_that_asks_for_it(
    cache, stream_library, random_array, assert_same
):
    library, rows = stream_library, random_array(2, 5000)

    @cache.memoize
    def each_row():
        yield from map(library.upload, rows)

    list(each_row())
    items = each_row()
    with library.on(library.stream()):
        library.delay()
        next(items)
    with library.on(library.stream()):
        assert_same(library.download(next(items)), rows[1])


def test_the_disk_gets_a_tensor_that_is_still_queued(
    stream_library, tmp_path, random_array, assert_same
):
    library, x = stream_library, random_array(5000)

    async def increment(x):
        library.delay()
        return x + 1

    for hits in 0, 1:
        with sc.Cache("1MiB", disk=sc.Disk(tmp_path, size="8MiB")) as cache:
            with library.on(library.stream()):
                y = asyncio.run(cache.memoize(version=1)(increment)(library.upload(x)))
                assert_same(library.download(y), x + 1)
            assert cache.disk_stats().hits == hits
