"""The cache shares its process: with other contexts, graphs and GPUs, and with forked children."""

import os

import pytest

import servecore as sc


def test_a_foreign_context_is_restored(cache, pytorch, threads, random_array, assert_same):
    driver = pytest.importorskip("cuda.bindings.driver")
    host = random_array(5000)
    x = pytorch.upload(host)
    expected = cache.key(x, model="m")

    def use():
        _, device = driver.cuDeviceGet(0)
        # From CUDA 13, cuCtxCreate starts with a parameter more.
        options = (None, 0) if driver.CUDA_VERSION >= 13000 else (0,)
        status, foreign = driver.cuCtxCreate(*options, device)
        assert status == 0
        try:
            assert cache.key(x, model="m") == expected
            assert cache.put(expected, x)
            assert int(driver.cuCtxGetCurrent()[1]) == int(foreign)
        finally:
            driver.cuCtxDestroy(foreign)

    threads.start(use).result()
    assert_same(pytorch.download(cache.get(expected)), host)


def test_hits_in_a_new_thread_leave_a_capture_whole(cache, pytorch, threads):
    torch = pytorch.torch
    x, counter = torch.ones(5000, device="cuda"), torch.zeros(1, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    assert cache.put(cache.key(x, model="m"), x)

    def hit():
        with torch.cuda.stream(side):
            return [cache.get(cache.key(x, model="m")) for _ in range(3)]

    # A live tensor keeps a block of this stream in PyTorch's pool, so the hits need no cudaMalloc.
    hits = threads.start(hit).result()
    with torch.cuda.graph(graph):
        counter += 1
        hits += threads.start(hit).result()
    graph.replay()
    pytorch.wait()
    assert counter.item() == 1
    assert all(torch.equal(found, x) for found in hits)


@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_mapped_memory_of_another_gpu_is_stored_in_the_arena(run_python, gpu_count, allocator):
    if gpu_count < 2:
        pytest.skip("this needs two GPUs")
    run_python(f"""
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {allocator!r}
        import torch, servecore as sc

        cache = sc.Cache("64MiB", device="cuda:0")
        for count in 1, 6:
            response = [torch.rand(300_001, device="cuda:1") for _ in range(count)]
            key = cache.key(count, model="m")
            assert cache.put(key, response)
            assert all(map(torch.equal, cache.get(key), response))
    """)


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="it needs smaps_rollup")
@pytest.mark.usefixtures("pytorch")
def test_a_fork_does_not_copy_a_host_cache(run_python):
    answer, private_mib = run_python("""
        import os, torch, servecore as sc

        cache, x = sc.Cache("1GiB"), torch.ones(1 << 20, device="cuda")
        key = cache.key("host", model="m")
        cache.put(key, "answer")
        for index in range(200):
            assert cache.put(cache.key(index, model="m"), x)
        if os.fork() == 0:
            with open("/proc/self/smaps_rollup") as lines:
                (kib,) = [line.split()[1] for line in lines if line.startswith("Private_Dirty")]
            print(cache.get(key), int(kib) // 1024, flush=True)
            os._exit(0)
        os.wait()
    """).split()
    assert answer == "answer"
    assert int(private_mib) < 400


def test_a_response_larger_than_the_staging_memory_comes_back(library, random_array, assert_same):
    hosts = [random_array(size, dtype="uint8") for size in (3, (40 << 20) + 1, 5)]
    with sc.Cache("128MiB") as cache:
        key = cache.key("request", model="m")
        assert cache.put(key, [library.upload(host) for host in hosts])
        for found in [cache.get(key) for _ in range(4)]:
            assert_same([library.download(tensor) for tensor in found], hosts)
