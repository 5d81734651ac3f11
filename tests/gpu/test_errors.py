"""Each way in which a GPU cannot be used has a clear message."""

import pytest

import servecore as sc


def test_no_such_device(gpu_count):
    with pytest.raises(sc.CudaError, match=f"cuda:{gpu_count}"):
        sc.Cache("1MiB", device=f"cuda:{gpu_count}")


def test_an_arena_larger_than_the_card(pytorch):
    largest = sc._core.MAX_SIZE
    if pytorch.torch.cuda.get_device_properties(0).total_memory >= largest:
        pytest.skip("the largest cache fits on this GPU")
    with pytest.raises(sc.CudaError, match="cuMemAlloc"):
        sc.Cache(largest, device="cuda:0")


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "CUDA_ERROR_NO_DEVICE"),
        ("import servecore.cache.nvrtc as n; n._folders = lambda major: []", "servecore[cuda1"),
    ],
)
def test_no_visible_gpu_and_no_extra(run_python, setup, message):
    assert message in run_python(f"""
        import os, sys
        {setup}
        import servecore as sc

        try:
            sc.Cache("1MiB", device="cuda:0")
        except (sc.Error, ModuleNotFoundError) as error:
            print(error)
    """)


@pytest.mark.usefixtures("pytorch")
def test_use_after_fork(run_python):
    child, parent = run_python("""
        import os, torch, servecore as sc

        cache, x = sc.Cache("1MiB", device="cuda:0"), torch.ones(5000, device="cuda")
        key = cache.key(x, model="m")
        cache.put(key, x)
        if os.fork() == 0:
            try:
                cache.key(x, model="m")
            except sc.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(cache.get(key).sum().item())
    """).splitlines()
    assert "fork" in child
    assert parent == "5000.0"


@pytest.mark.parametrize("call", ["key", "put", "get"])
def test_use_during_graph_capture_leaves_the_capture_whole(cache, pytorch, call):
    torch = pytorch.torch
    x, graph = torch.zeros(5000, device="cuda"), torch.cuda.CUDAGraph()
    held, absent = cache.key(x, model="m"), cache.key("absent", model="m")
    assert cache.put(held, x)
    calls = {
        "key": lambda: cache.key(x, model="m"),
        "put": lambda: cache.put(absent, x),
        "get": lambda: cache.get(held),
    }
    with torch.cuda.graph(graph):
        x += 1
        with pytest.raises(sc.CudaError, match="captur"):
            calls[call]()
    graph.replay()
    assert x.sum().item() == 5000
    assert len(cache) == 1
