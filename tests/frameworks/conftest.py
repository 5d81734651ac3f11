"""Fixtures for tests with real frameworks: a local Ray, and a check of listening addresses."""

import contextlib
import gc
import ipaddress
import os
import struct
import warnings
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="session")
def examples():
    """Return the examples folder, and make its modules importable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield EXAMPLES


@pytest.fixture(scope="module")
def local_ray(examples):
    """The `ray` module, connected to a new node of 8 logical CPUs that uses only loopback."""
    import ray

    from local_ray import local_ray

    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            stack.enter_context(local_ray(cpus=8))
        yield ray
        with warnings.catch_warnings(action="ignore"):
            stack.close()
            gc.collect()  # Ray leaves files and processes for the collector to warn about.


def descendants(pid):
    found = [pid]
    for parent in found:
        for children in Path(f"/proc/{parent}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += map(int, children.read_text().split())
    return found


def parse_host(text):
    """Return the host of a /proc/net address, which is 32-bit words in native byte order."""
    digits = text.partition(":")[0]
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    host = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(host, "ipv4_mapped", None) or host


@pytest.fixture(scope="session")
def listening_hosts():
    """Return the addresses on which a process and its descendants accept TCP connections."""

    def listening_hosts(pid):
        held = set()
        for process in descendants(pid):
            with contextlib.suppress(OSError):
                for descriptor in Path(f"/proc/{process}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        held.add(os.readlink(descriptor))
        tables = Path("/proc/net").glob("tcp*")
        rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        return {parse_host(r[1]) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in held}

    return listening_hosts
