"""The test driver catches the mistakes that the other tests count on it to catch."""

import ctypes
import os
from ctypes import byref, c_size_t

import cupy
import fake_driver
import pytest
from fake_driver import call
from samples import assert_holds, on_device, random_array


@pytest.fixture
def context():
    handle = c_size_t()
    assert call("cuInit", 0) == call("cuDevicePrimaryCtxRetain", byref(handle), 0) == 0
    assert call("cuCtxPushCurrent", handle) == 0
    yield
    assert call("cuCtxPopCurrent", None) == 0


def test_work_is_not_done_until_its_own_stream_is_waited_for():
    x = on_device(random_array(64))
    with cupy.cuda.Stream() as side:
        x.set(random_array(64, seed=1))
    assert_holds(x, random_array(64))
    side.synchronize()
    assert_holds(x, random_array(64, seed=1))


def test_cpu_cannot_read_device_memory():
    x = on_device(random_array(64))
    reader, writer = os.pipe()
    with open(reader), open(writer):
        assert ctypes.CDLL(None).write(writer, c_size_t(x._address()), 64) == -1


def test_copy_that_outlives_its_memory_is_reported(context):
    x, scratch = on_device(random_array(64)), c_size_t()
    assert call("cuMemAlloc", byref(scratch), 64) == 0
    assert call("cuMemcpyAsync", x._address(), scratch, 64, 0) == call("cuMemFree", scratch) == 0
    fake_driver.finish_all()
    assert fake_driver.take_misuses() == [
        "cuMemcpyAsync touches device memory that is not allocated"
    ]


def test_plain_copy_of_an_array_between_devices_is_reported(context):
    near, far = on_device(random_array(64)), on_device(random_array(64), 1)
    assert call("cuMemcpyAsync", near._address(), far._address(), 64, 0) != 0
    assert fake_driver.take_misuses() == [
        "cuMemcpyAsync cannot reach another device's mapped memory"
    ]


def test_call_without_a_context_is_reported():
    assert call("cuInit", 0) == call("cuCtxSetCurrent", 0) == 0
    assert call("cuStreamSynchronize", 0) != 0
    assert fake_driver.take_misuses() == ["cuStreamSynchronize has no context"]
