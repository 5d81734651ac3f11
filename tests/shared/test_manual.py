"""The example in docs/shared.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "shared.md"


def test_a_second_process_gets_the_first_ones_answer(name, run_python):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    script = example.replace('"search"', repr(name)) + "rank('cats')\nprint(cache.stats().hits)"
    assert [run_python(script) for _ in range(2)] == ["0", "1"]
