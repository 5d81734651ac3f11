"""Runs the tests in driver/, in a process whose CUDA driver is ours.

A process installs one driver for good, so no other test may share it. To choose among the tests,
set SERVECORE_TEST_ARGS, for example to "-k rows".
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("driver")

# The two ways to export a tensor differ only in how its address, shape and stream are found.
TESTS = {
    "capsules": [FOLDER],
    "exchange": [FOLDER / f"test_{name}.py" for name in ("round_trips", "keys", "rows", "memoize")],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which(compiler[0]) is None:
        pytest.skip("the test driver needs a C++ compiler")
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    flags = ["-std=c++20", "-Og", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, *flags, FOLDER / "native/driver.cc", "-o", path], check=True)
    return path


@pytest.mark.parametrize("export", TESTS)
def test_cuda_tensors_are_cached_correctly_over_a_deferring_driver(library, export, tmp_path):
    search = filter(None, [str(FOLDER / "support"), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(search),
        "SERVECORE_TEST_DRIVER": str(library),
        "SERVECORE_TEST_EXPORT": export,
    }
    options = ["-q", "--tb=short", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    options += shlex.split(os.environ.get("SERVECORE_TEST_ARGS", ""))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "driver_fixtures", *options, *TESTS[export]],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        check=False,
    )
    if done.returncode != 0:
        pytest.fail(f"exit status {done.returncode}\n{done.stdout}", pytrace=False)
