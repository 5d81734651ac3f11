"""What the CUDA driver says about this host, asked without initialising it.

Once a process has initialised the driver, its forked children cannot use CUDA, and a change to
CUDA_VISIBLE_DEVICES has no effect. This file is also a script, so it imports nothing of ours.
"""

import contextlib
import ctypes
import functools
import os
import sys

_NOT_INITIALIZED = 3  # CUresult
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_PROBE_SECONDS = 60


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def major_version() -> int | None:
    """Return the newest major version of CUDA that the driver supports, if there is a driver."""
    version = ctypes.c_int()
    if (driver := library()) is None or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000


def is_unused() -> bool:
    """Whether there is a driver, and nothing in this process has initialised it."""
    if (driver := library()) is None:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)


def compute_capabilities() -> list[float]:
    """Return each visible GPU's compute capability. With no driver there are none."""
    if is_unused() and (found := _ask_a_child(os.getenv("CUDA_VISIBLE_DEVICES"))) is not None:
        return list(found)
    return _ask_the_driver()


@functools.cache
def _ask_a_child(visible_devices: str | None) -> list[float] | None:
    import subprocess  # here, to keep `import servecore` quick

    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [sys.executable or "", "-I", "-S", __file__]
        return list(map(float, subprocess.check_output(command, timeout=_PROBE_SECONDS).split()))
    return None


def _ask_the_driver() -> list[float]:
    driver, count = library(), ctypes.c_int()
    if driver is None or driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []

    def attribute(which: int, ordinal: int) -> int:
        device, value = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    return [
        float(
            f"{attribute(_COMPUTE_CAPABILITY_MAJOR, n)}.{attribute(_COMPUTE_CAPABILITY_MINOR, n)}"
        )
        for n in range(count.value)
    ]


if __name__ == "__main__":
    print(*_ask_the_driver())
