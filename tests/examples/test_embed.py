"""Runs examples/embed.py as a process, with the real model and a small input file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
LINES = ["The cat sat on the mat.", "Où est la gare ?", "A cache remembers answers."]
SHORT_RUN = ["--requests", "50", "--batches", "4"]

# The example, with a model that never gives the same answer twice.
WITH_DRIFTING_MODEL = """
import itertools, sys
import embed, minilm
real, calls = minilm.MiniLM.embed, itertools.count()
minilm.MiniLM.embed = lambda self, texts: real(self, texts) + next(calls)
sys.exit(embed.main())
"""


def run_example(path, *, program=("embed.py",), **environment):
    return subprocess.run(
        [sys.executable, *program, path, *SHORT_RUN],
        cwd=EXAMPLES,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=LONG_DEADLINE,
        check=False,
    )


def hit_rate(output, name):
    (line,) = (line for line in output.splitlines() if line.startswith(f"  {name}  "))
    return line.removeprefix(f"  {name}").split()[0]


def assert_one_line_error(result, message):
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.fixture
def text_file(tmp_path):
    """A file with a byte order mark and CRLF, as Notepad saves it, and blank and repeated lines."""
    path = tmp_path / "lines.txt"
    path.write_text("\n".join([*LINES, "", LINES[0]]), encoding="utf-8-sig", newline="\r\n")
    return path


def test_each_distinct_line_misses_once(text_file):
    result = run_example(text_file)
    assert result.returncode == 0, result.stderr
    assert "3 distinct lines" in result.stdout
    assert "synthetic" in result.stdout
    assert hit_rate(result.stdout, "memoize") == f"{47 / 50:.1%}"
    assert hit_rate(result.stdout, "memoize: whole requests") == "0.0%"
    # At worst the whole first batch of four misses.
    assert 75 <= float(hit_rate(result.stdout, "memoize_rows: each row").rstrip("%")) < 100
    assert [hit_rate(result.stdout, name) for name in ("this process", "a second process")] == [
        "3",
        "0",
    ]


def test_unequal_answers_fail_the_run(text_file):
    result = run_example(text_file, program=("-c", WITH_DRIFTING_MODEL))
    assert result.returncode == 1
    assert result.stdout.count("DIFFER") == 2, result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b" \n\n", "is empty"), ("café".encode("cp1252"), "not UTF-8")],
    ids=["missing", "empty", "undecodable"],
)
def test_unusable_file_is_a_one_line_error(tmp_path, content, message):
    path = tmp_path / "lines.txt"
    if content is not None:
        path.write_bytes(content)
    assert_one_line_error(run_example(path), message)


def test_unavailable_model_is_a_one_line_error(text_file, tmp_path):
    result = run_example(text_file, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "no-models"))
    assert_one_line_error(result, "cannot download Xenova/all-MiniLM-L6-v2")
