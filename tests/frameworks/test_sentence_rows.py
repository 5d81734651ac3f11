"""The sentence-transformers recipe. tests/cache/wrap/ compares its answers with the library's."""

import subprocess
import sys
from pathlib import Path

from waiting import LONG_DEADLINE

RECIPE = Path(__file__).parents[2] / "examples" / "recipes" / "sentence_rows.py"


def test_the_second_batch_computes_only_its_new_sentence():
    # The deadline is long because the recipe may download the model.
    done = subprocess.run(
        [sys.executable, RECIPE], capture_output=True, text=True, timeout=4 * LONG_DEADLINE
    )
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert "(2, 384)" in first and "hits=0, misses=2" in first
    assert "(3, 384)" in second and "hits=2, misses=3" in second
