"""Checks every interleaving of the store's protocols with spin, and that each rule is needed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from waiting import LONG_DEADLINE

MODELS = sorted(Path(__file__).parent.glob("*.pml"))
MUTATIONS = [
    pytest.param(model, name, id=f"{model.stem}-{name.lower()}")
    for model in MODELS
    for name in sorted(set(re.findall(r"\bMUTATE_(\w+)", model.read_text())))
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("spin") and "CI" not in os.environ, reason="needs spin"),
]


@pytest.fixture
def verify(tmp_path):
    def run(*command):
        options = {"cwd": tmp_path, "timeout": LONG_DEADLINE, "text": True}
        return subprocess.check_output(command, **options)

    def verify(model, *defines):
        run("spin", *defines, "-a", model)
        run("cc", "-O0" if defines else "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c")
        return run("./pan", "-m10000000")

    return verify


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.stem)
def test_protocol_holds_in_every_interleaving(verify, model):
    report = verify(model)
    assert "errors: 0" in report, report
    assert not re.search("depth too small|not completed|out of memory", report), report


@pytest.mark.parametrize(("model", "mutation"), MUTATIONS)
def test_protocol_fails_without_each_rule(verify, model, mutation):
    assert re.search(
        "assertion violated|invalid end state \\(", verify(model, f"-DMUTATE_{mutation}")
    )
