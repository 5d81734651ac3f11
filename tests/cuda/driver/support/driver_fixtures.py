"""A pytest plugin with the fixtures for tests that use the test driver."""

import contextlib
import gc
import uuid

import fake_driver
import pytest
from waiting import eventually

import servecore as sc

# The counts that a test must not increase. Events and staging buffers may be kept for reuse.
MUST_NOT_LEAK = ("live device bytes", "live registered bytes", "live contexts", "live arrays")


def pytest_collection_finish():
    gc.freeze()  # keeps the collection after each test short


@pytest.fixture(autouse=True)
def _check_for_misuse_and_leaks():
    """Fail a test that misuses the driver, or whose caches leave anything behind."""
    before = fake_driver.counts()
    yield
    gc.collect()
    fake_driver.finish_all()
    assert fake_driver.take_misuses() == []
    after = fake_driver.counts()
    assert {name: after[name] for name in MUST_NOT_LEAK if after[name] > before[name]} == {}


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
def each_cache(open_cache):
    """Runs the test twice: with a host cache, and with a device cache."""
    return open_cache("4MiB")


@pytest.fixture
def shared_cache():
    """A host cache that is page-locked. A private one stages its copies."""
    name = f"driver-test-{uuid.uuid4().hex}"
    with sc.Cache("4MiB", shared=name) as cache:
        sc.Cache.unlink(name)
        yield cache


@pytest.fixture
def arena():
    with sc.Cache("256KiB", device="cuda:0") as cache:
        yield cache


@pytest.fixture(scope="session")
def wait_until_blocked():
    """Wait until some thread is blocked on a stalled stream."""
    return lambda: eventually(lambda: fake_driver.counts()["waiters"])
