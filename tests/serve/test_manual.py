"""The tables in docs/serving.md and docs/grpc.md are whole."""

import re
from pathlib import Path

import pytest

from servecore.cli import main

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "serving.md").read_text() + (DOCS / "grpc.md").read_text()


def test_the_flags_are_the_commands(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    usages = re.findall(r"^  (--.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    flags = set(re.findall(r"--[\w-]+", " ".join(usages)))
    assert set(re.findall(r"`(--[\w-]+)`", PAGE)) == flags


def test_the_metrics_are_the_servers(server):
    listed = set()
    for before, choices, after in re.findall(r"`((?:nv|servecore)_\w*)(?:{(.*?)}(\w*))?`", PAGE):
        listed |= {before + choice + after for choice in choices.split(",")}
    assert listed == {name for name, *_ in server.metrics()}
