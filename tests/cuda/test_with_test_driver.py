"""Runs the tests in driver/ in a child process, with the test driver in place of CUDA's.

A process cannot change its driver once it has one, so these tests cannot share a process with any
others. To choose among them, set SERVECORE_TEST_ARGS, for example to "-k rows".
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

FOLDER = Path(__file__).with_name("driver")

# A tensor is exported either as a DLPack capsule or through DLPack's C exchange API. They differ
# only in how the address, shape and stream are found, so the second is given fewer tests.
EXCHANGE = [FOLDER / f"test_{name}.py" for name in ("round_trips", "keys", "rows", "memoize")]
RUNS = [
    pytest.param("capsules", [FOLDER, "-m", "not slow"], id="capsules"),
    pytest.param("capsules", [FOLDER, "-m", "slow"], id="capsules, slow", marks=pytest.mark.slow),
    pytest.param("exchange", EXCHANGE, id="exchange", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which(compiler[0]) is None:
        pytest.skip("the test driver needs a C++ compiler")
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    flags = ["-std=c++20", "-Og", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler, *flags, FOLDER / "native/driver.cc", "-o", path], check=True)
    return path


@pytest.mark.parametrize(("export", "tests"), RUNS)
def test_the_driver_tests_pass(library, export, tests, tmp_path):
    search = filter(None, [str(FOLDER / "support"), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(search),
        "SERVECORE_TEST_DRIVER": str(library),
        "SERVECORE_TEST_EXPORT": export,
    }
    options = ["-q", "--tb=short", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    options += shlex.split(os.environ.get("SERVECORE_TEST_ARGS", ""))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "driver_fixtures", *options, *tests],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LONG_DEADLINE,
        check=False,
    )
    if done.returncode != 0:
        pytest.fail(f"exit status {done.returncode}\n{done.stdout}", pytrace=False)
