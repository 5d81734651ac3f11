"""Runs examples/stream.py as a process, with the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

EXAMPLE = Path(__file__).parents[2] / "examples" / "stream.py"


@pytest.mark.slow
def test_callers_share_one_sampling_until_the_weights_change():
    result = subprocess.run(
        [sys.executable, EXAMPLE, "--tokens", "16"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # more are far slower on a busy machine
        capture_output=True,
        text=True,
        timeout=LONG_DEADLINE,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    *shared, fresh = (
        line.split(" ms  ", 1)[1] for line in result.stdout.split("\n") if " ms  " in line
    )
    assert len(shared) == 3 and len(set(shared)) == 1
    assert fresh not in shared
