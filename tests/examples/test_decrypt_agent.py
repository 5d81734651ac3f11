"""Runs examples/decrypt_agent.py as a process."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "decrypt_agent.py"


def test_only_the_right_key_serves_and_no_plain_copy_is_left(run_python, tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    right_key, other_key = run_python(EXAMPLE.read_text()).split("With another key:")
    assert "-> [[531.0, 642.0]]" in right_key
    assert "cannot decrypt linear/1/model.onnx.enc" in other_key
    assert other_key.endswith("holds linear/1/model.onnx.enc and linear/config.pbtxt")
    assert list(temporary.rglob("*.onnx*")) == []
