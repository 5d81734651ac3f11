"""Runs examples/hot_swap.py as a process."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "hot_swap.py"

# The example, with a publisher that always writes the first version's weights.
WITH_STALE_WEIGHTS = f"""
import sys
sys.path.insert(0, {str(EXAMPLE.parent)!r})
import hot_swap
publish = hot_swap.publish
hot_swap.publish = lambda root, source, version: publish(root, source, 1)
assert hot_swap.main() == 1
"""


def test_no_request_fails_or_is_stale(run_python):
    output = run_python(EXAMPLE.read_text(), "--swaps", 3)
    assert re.findall(r"Version (\d+) is serving", output) == ["2", "3", "4"]
    assert re.search(r"\n[1-9]\d* requests, [1-9]\d* cached, 0 failed, 0 stale$", output)


def test_stale_answers_fail_the_run(run_python):
    assert re.search(r"0 failed, [1-9]\d* stale$", run_python(WITH_STALE_WEIGHTS, "--swaps", 2))
