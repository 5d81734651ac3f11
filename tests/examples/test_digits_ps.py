"""Runs examples/digits_ps.py as a process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits_ps.py"


def test_the_shards_reach_the_accuracy_of_local_training():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=LONG_DEADLINE)
    on_shards, local = map(float, re.findall(r"([\d.]+)%", printed))
    assert local > 93
    assert on_shards > local - 1
