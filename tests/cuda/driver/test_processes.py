"""The first use in a process, a fork after it, and an exit with work still queued."""

import textwrap

import pytest

pytestmark = pytest.mark.slow  # each test starts an interpreter

PRELUDE = """
import os, sys
import cupy, fake_driver
import servecore as sc
from samples import assert_holds, get, random_array, on_device, put
from servecore.errors import CudaError

device = None if sys.argv[1] == "None" else sys.argv[1]
host = random_array((6, 2048))
x = on_device(host)

def error_of(action):
    try:
        action()
    except CudaError as error:
        return str(error)
    return "nothing was raised"
"""


def script(body):
    return (
        PRELUDE + textwrap.dedent(body) + "assert not (found := fake_driver.take_misuses()), found"
    )


def test_failure_in_setting_up_is_named_and_can_be_retried(run_python, device):
    steps = """
        def use():
            with sc.Cache("1MiB", device=device) as cache:
                put(cache, x, x)
                assert_holds(get(cache, x), host)

        for function in sys.argv[2:]:
            with fake_driver.failing(function):
                assert function in (message := error_of(use)), (function, message)
        use()
        assert fake_driver.counts()["live device bytes"] == 0
    """
    functions = ["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuModuleLoadData"]
    run_python(script(steps), device, *functions)


def test_forked_child_is_refused_and_never_calls_the_driver(run_python, device):
    steps = """
        cache = sc.Cache("1MiB", device=device)
        put(cache, 0, x)
        put(cache, "host", "answer")
        pending = get(cache, 0)
        assert fake_driver.counts()["live registered bytes"] == 0  # a fork would copy them
        if os.fork() == 0:
            for action in (
                lambda: get(cache, 0),
                lambda: put(cache, 1, x),
                lambda: cache.key(x, model="m"),
                lambda: sc.Cache("1MiB", device="cuda:0"),
            ):
                assert "fork" in (message := error_of(action)), message
            if device is None:
                assert get(cache, "host") == "answer"
                assert put(cache, "large", bytes(900_000))
                cache.stats()
            cache.close()
        else:
            assert os.wait()[1] == 0
            assert_holds(pending, host)
            assert_holds(get(cache, 0), host)
    """
    run_python(script(steps), device)


def test_process_exits_cleanly_with_a_copy_pending(run_python, device):
    steps = """
        cache = sc.Cache("1MiB", device=device)
        put(cache, 0, x)
        pending = get(cache, 0)
    """
    run_python(script(steps), device)
