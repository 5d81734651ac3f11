"""Checks an installed servecore without a test runner. .ci/check-installs and cibuildwheel run it.

With `--extras`, it also imports every subpackage and makes an RPC. That needs the redis, rpc and
serve extras.
"""

import http.client
import importlib
import importlib.metadata
import json
import pkgutil
import platform
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from pathlib import Path

import numpy as np

import servecore as sc


def check_files():
    assert Path(sc.__file__).is_relative_to(sysconfig.get_path("platlib")), sc.__file__
    shipped = {file.name for file in importlib.metadata.files("servecore")}
    assert {"py.typed", "_core.pyi", "xxhash-LICENSE"} <= shipped, shipped


def check_values():
    cache = sc.Cache("1MiB")
    key = cache.key({"x": np.arange(3), "text": np.array(["a", "bc"])}, model="m")
    assert cache.put(key, {"y": np.ones(2, ">f4"), "n": np.int8(3)})
    assert cache.get(key)["y"].tolist() == [1, 1] and cache.get(key, copy=False)["n"] == 3


def check_rows():
    batches = []

    @sc.Cache("1MiB").memoize_rows("x")
    def negate(x):
        batches.append(x.tolist())
        return -x

    negate(np.array([1, 2]))
    assert negate(np.array([2, 3])).tolist() == [-2, -3]
    assert batches == [[1, 2], [3]]


def check_disk():
    with tempfile.TemporaryDirectory() as folder:
        for misses in (2, 0):
            with sc.Cache("1MiB", disk=sc.Disk(folder, size="8MiB")) as cache:
                negate = cache.memoize_rows("x", version=1)(lambda x: [-each for each in x])
                assert negate([1, 2]) == [-1, -2]
                assert negate.cache_info().misses == misses


def check_command_and_shared_cache():
    name, command = f"smoke-{uuid.uuid4().hex}", Path(sysconfig.get_path("scripts"), "servecore")
    try:
        cache = sc.Cache("1MiB", shared=name)
        assert cache.put(cache.key("request", model="m"), "answer")
        subprocess.run([command, "cache", "clear", name], check=True, stdout=subprocess.DEVNULL)
        assert len(cache) == 0
    finally:
        sc.Cache.unlink(name)


def check_public_names():
    for part in pkgutil.iter_modules(sc.__path__, "servecore."):
        if part.ispkg:
            module = importlib.import_module(part.name)
            for name in getattr(module, "__all__", ()):
                assert hasattr(module, name), (part.name, name)


def check_rpc():
    from servecore import rpc

    with rpc.Server("tcp://127.0.0.1:0") as server:
        server.register("double", lambda x: 2 * x)
        with rpc.Client(server.address, transport="tcp") as client:
            assert client.call("double", 21) == 42


ECHO_MODEL = """import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse(request.inputs()) for request in requests]
"""


def check_server():
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1.5, 2.0]}
    with tempfile.TemporaryDirectory() as folder:
        config = "max_batch_size: 4 dynamic_batching {}"
        sc.publish(folder, "echo", {}, files={"model.py": ECHO_MODEL.encode()}, config=config)
        command = [sys.executable, "-m", "servecore", "serve", "--model-repository", folder]
        with subprocess.Popen([*command, "--http-port=0"], stdout=subprocess.PIPE) as server:
            try:
                line = next(line for line in server.stdout if line.startswith(b"Serving on"))
                connection = http.client.HTTPConnection("127.0.0.1", int(line.split(b":")[-1]))
                connection.request(
                    "POST", "/v2/models/echo/infer", json.dumps({"inputs": [tensor]})
                )
                assert json.load(connection.getresponse())["outputs"] == [tensor]
                connection.close()
            finally:
                server.terminate()
        assert server.returncode == 0


if __name__ == "__main__":
    check_files()
    check_values()
    check_rows()
    check_disk()
    check_command_and_shared_cache()
    if "--extras" in sys.argv:
        check_public_names()
        check_rpc()
        check_server()
    print(f"works on Python {platform.python_version()} with NumPy {np.__version__}")
