"""A library that another thread is still importing is treated as not imported."""

import dataclasses
import importlib
import sys
import threading

import numpy as np
import pytest
from children import isolated

import servecore as sc

HALF_IMPORTED = "import sys; Array = ndarray = object; sys.started.set(); sys.resume.wait()"


@pytest.mark.parametrize("library", ["torch", "jax", "cupy"])
@isolated
def test_half_imported_library_is_left_alone(tmp_path, library):
    assert library not in sys.modules
    sys.started, sys.resume = threading.Event(), threading.Event()
    (tmp_path / f"{library}.py").write_text(HALF_IMPORTED)
    sys.path.insert(0, str(tmp_path))
    threading.Thread(target=importlib.import_module, args=[library], daemon=True).start()
    sys.started.wait()

    @dataclasses.dataclass
    class Point:
        x: int

    cache = sc.Cache("1MiB")
    key = cache.key(Point(1), model="m")
    assert cache.put(key, Point(2))
    assert cache.get(key) == Point(2)
    with pytest.raises(TypeError, match="is not a supported type"):
        cache.key(object(), model="m")
    sc.publish(tmp_path / "models", "m", {"w": np.ones(2)})
