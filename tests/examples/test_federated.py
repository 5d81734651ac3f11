"""Runs examples/federated.py as a process."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "federated.py"


@pytest.mark.parametrize(("flags", "sites"), [((), "01234"), (("--kill",), "1234")])
def test_federated_digits_come_within_two_points_of_centralised(run_python, flags, sites):
    output = run_python(EXAMPLE.read_text(), *flags)
    assert f"The last round had {', '.join(f'site-{n}' for n in sites)}\n" in output
    federated, centralised, alone = map(float, re.findall(r"([\d.]+)%", output))
    assert centralised > 96
    assert federated >= centralised - 2 > alone
