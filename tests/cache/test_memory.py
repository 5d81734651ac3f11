"""`size` bounds all that the cache holds, and little of it is wasted."""

import numpy as np
import pytest

import servecore as sc

MEASURE = """
import os
import sys
import numpy as np
import servecore as sc

def resident():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def fill(cache, response, passes):
    count = 0
    while count <= passes * len(cache):
        for count in range(count + 1, count + 1001):
            cache.put(cache.key(count, model="m"), response)

size, response = 16 << 20, np.ones(int(sys.argv[1]), np.uint8)
fill(sc.Cache("64KiB"), response, 2)  # Brings in the code's own pages.
before = resident()
cache = sc.Cache(size)
"""


@pytest.mark.parametrize("response_bytes", [16, 4096])
def test_resident_memory_stays_within_size(run_python, response_bytes):
    script = MEASURE + "fill(cache, response, 10); print((resident() - before) / size)"
    assert 0.5 < float(run_python(script, response_bytes)) <= 1.05


@pytest.mark.parametrize(
    "release",
    [
        "cache.close()",
        "del cache",
        "view = cache.get(key, copy=False); cache.close(); del view",
    ],
)
def test_memory_returns_to_the_system(run_python, release):
    script = MEASURE + (
        "fill(cache, response, 1)\n"
        "key = cache.key('last', model='m'); cache.put(key, response)\n"
        f"{release}\n"
        "del key; import gc; gc.collect(); print((resident() - before) / size)"
    )
    assert float(run_python(script, 4096)) < 0.2


def test_4_kib_responses_fill_nine_tenths_of_size(put_all):
    with sc.Cache("16MiB") as cache:
        requests = np.arange(20_000).reshape(-1, 2)
        put_all(cache, requests, np.zeros(1024, np.float32))
        assert 0.9 * 2**24 <= len(cache) * 4096 <= 2**24
