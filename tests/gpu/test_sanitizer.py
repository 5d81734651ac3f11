"""compute-sanitizer finds no out-of-bounds access in the kernels and copies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

TESTS = [Path(__file__).with_name(f"test_{name}.py") for name in ("digest", "rows", "values")]


@pytest.mark.slow
@pytest.mark.usefixtures("pytorch")
def test_compute_sanitizer_finds_no_error():
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=folders)):
        pytest.skip("compute-sanitizer is not installed")
    # API errors are ignored, since libraries probe the driver with calls that are meant to fail.
    # servecore checks the result of each call that it makes.
    options = ["--tool", "memcheck", "--error-exitcode", "9", "--report-api-errors", "no"]
    chosen = ["-k", "not CuPy and not Jax and not delayed"]
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-m", "pytest", "-q", *chosen, *TESTS],
        # Each tensor gets an allocation of its own, so that an overrun is detected.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * LONG_DEADLINE,
        check=False,
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
