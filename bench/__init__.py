"""Benchmarks: one module a question, each with a `measure()` that yields rows of the table."""

import sys
from pathlib import Path

# The examples are plain scripts, not a package. The benchmarks share their model and traffic.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
