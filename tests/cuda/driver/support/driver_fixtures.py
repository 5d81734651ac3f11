"""A pytest plugin with the fixtures for tests that use the test driver."""

import contextlib
import gc
import time

import fake_driver
import pytest

import servecore as sc

# Events and staging buffers are not here, because they may be kept for reuse.
NEVER_KEPT = ("live device bytes", "live registered bytes", "live contexts", "live arrays")


def pytest_collection_finish():
    gc.freeze()  # keeps the collection after each test short


@pytest.fixture(autouse=True)
def _driver_is_used_well():
    """Fail a test that misuses the driver, or whose caches leave anything behind."""
    before = fake_driver.counts()
    yield
    gc.collect()
    fake_driver.finish_all()
    assert fake_driver.take_misuses() == []
    after = fake_driver.counts()
    assert {name: after[name] for name in NEVER_KEPT if after[name] > before[name]} == {}


@pytest.fixture(params=[None, "cuda:0"], ids=["host", "device"])
def device(request):
    return request.param


@pytest.fixture
def open_cache(device):
    with contextlib.ExitStack() as stack:

        def open_cache(size, **options):
            return stack.enter_context(sc.Cache(size, device=device, **options))

        yield open_cache


@pytest.fixture
def either(open_cache):
    """A host cache, and then a device cache."""
    return open_cache("4MiB")


@pytest.fixture
def arena():
    with sc.Cache("256KiB", device="cuda:0") as cache:
        yield cache


@pytest.fixture(scope="session")
def until_blocked():
    """Return once a thread is waiting for a stalled stream."""

    def until_blocked():
        deadline = time.monotonic() + 5
        while fake_driver.counts()["waiters"] == 0:
            assert time.monotonic() < deadline, "no thread waited, or it held the GIL"
            time.sleep(0.001)

    return until_blocked
