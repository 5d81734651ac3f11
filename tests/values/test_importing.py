"""A library that another thread is still importing is as good as absent."""

import pytest

SCRIPT = """
import dataclasses, importlib, pathlib, sys, threading
import numpy as np
import servecore as sc

library = sys.argv[1]
sys.started, sys.resume = threading.Event(), threading.Event()
pathlib.Path(f"{library}.py").write_text(
    "import sys; Array = ndarray = object; sys.started.set(); sys.resume.wait()"
)
importlib.invalidate_caches()
threading.Thread(target=importlib.import_module, args=[library], daemon=True).start()
sys.started.wait()

@dataclasses.dataclass
class Point:
    x: int

cache = sc.Cache("1MiB")
key = cache.key(Point(1), model="m")
assert cache.put(key, Point(2)) and cache.get(key) == Point(2)
try:
    cache.key(object(), model="m")
except TypeError as error:
    print(error)
sc.publish("models", "m", {"w": np.ones(2)})
"""


@pytest.mark.parametrize("library", ["torch", "jax", "cupy"])
def test_half_imported_library_is_left_alone(run_python, library):
    assert "is not a tensor, string or number" in run_python(SCRIPT, library)
