"""Runs examples/federated.py as a process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "federated.py"


@pytest.mark.parametrize(("flags", "sites"), [((), "01234"), (("--kill",), "1234")])
def test_federated_digits_come_within_two_points_of_centralised(flags, sites):
    command = [sys.executable, EXAMPLE, *flags]
    output = subprocess.check_output(command, text=True, timeout=LONG_DEADLINE)
    assert f"The last round had {', '.join(f'site-{n}' for n in sites)}\n" in output
    federated, centralised, alone = map(float, re.findall(r"([\d.]+)%", output))
    assert centralised > 96
    assert federated >= centralised - 2 > alone
