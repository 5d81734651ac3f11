"""The manual's snippets run, and its tables are whole."""

import re
from pathlib import Path

import numpy as np
import pytest

import servecore as sc
from servecore.cli import main

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "serving.md").read_text()


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def test_the_snippets_run_against_the_command(models, start, run_python, tmp_path):
    models.scaling("double", 2)
    (tmp_path / "models").symlink_to(models.root)
    (command,) = snippets(PAGE, "sh")
    server = start(*command.removeprefix("servecore serve --model-repository=models ").split())
    run_python("".join(snippets(PAGE, "python")).replace("127.0.0.1:8000", server.address))
    assert server.metrics()["nv_inference_request_success", "double", "1"] == 2


def test_the_ensembles_config_loads(models, cache):
    models.scaling("double", 2)
    models.write("quadruple", None, *snippets((DOCS / "models.md").read_text(), "pbtxt"))
    with sc.Repository(models.root, cache=cache) as repo:
        assert repo.infer("quadruple", {"x": np.float32([3])})["y"].tolist() == [12]


def test_the_flags_are_the_commands(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert set(re.findall(r"`(--[\w-]+)`", PAGE)) == flags


def test_the_metrics_are_the_servers(server):
    listed = set()
    for before, choices, after in re.findall(r"`((?:nv|servecore)_\w*)(?:{(.*?)}(\w*))?`", PAGE):
        listed |= {before + choice + after for choice in choices.split(",")}
    assert listed == {name for name, *_ in server.metrics()}
