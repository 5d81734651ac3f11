"""Benchmarks. Each is a module whose `measure()` yields rows of the results table."""

import sys
from pathlib import Path

# The benchmarks use the examples' model and traffic, and examples/ is not a package.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
