"""The installed NVRTC suits the driver, and its kernels load from the disk."""


def test_a_second_process_loads_the_kernels_that_the_first_compiled(
    pytorch, tmp_path, monkeypatch, run_python
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
        import sys, torch, servecore as sc
        from servecore.cache.nvrtc import Nvrtc

        if sys.argv[1] == "second":
            del Nvrtc.compile
        cache, x = sc.Cache("1MiB"), torch.arange(5000, device="cuda")
        print(cache.key(x, model="m") == cache.key(x + 0, model="m") != cache.key(-x, model="m"))
    """
    assert [run_python(script, which) for which in ("first", "second")] == ["True", "True"]
