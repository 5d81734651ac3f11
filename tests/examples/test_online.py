"""Runs examples/online once, and checks its claims against the files that it leaves."""

import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from waiting import LONG_DEADLINE

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "online"

# Runs the example, and records each process that it kills and the newest version at that moment.
WATCHED = f"""
import json, os, runpy, signal, sys
from pathlib import Path

def watch(event, arguments):
    if event == "os.kill" and arguments[1] == signal.SIGKILL:
        command = Path(f"/proc/{{arguments[0]}}/cmdline").read_text()  # empty, if it is dead
        newest = max(int(path.name) for path in Path("models/ranker").glob("[0-9]*"))
        with open("kills", "a") as kills:
            print(json.dumps([arguments[0], command, newest]), file=kills)

sys.addaudithook(watch)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""

# Runs the example's own check on the same traffic, with one detail falsified at a time.
FALSIFIED = f"""
import dataclasses, json, sys
from pathlib import Path

sys.path.insert(0, {str(EXAMPLE)!r})
from traffic import Answer, Failure, Traffic
from report import check_traffic

answer = Answer(**json.loads(Path("traffic.json").read_text())["answers"][0])
wrong = dataclasses.replace(answer, scores=[score + 1e-3 for score in answer.scores])

def passes(answer=answer, failed=1, corrupt=0):
    traffic = Traffic("")
    traffic.answers, traffic.failures = [answer], [Failure(failed, "reset")]
    return check_traffic(Path("models"), traffic, killed=1, corrupt=corrupt)

print([passes(), passes(answer=wrong), passes(failed=2), passes(corrupt=answer.version)])
"""


def run_example(folder):
    command = [sys.executable, "-c", WATCHED, "--keep", folder]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as example:
        try:
            printed, _ = example.communicate(timeout=LONG_DEADLINE)
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(example.pid, signal.SIGTERM)
            raise
    assert example.returncode == 0, printed
    return printed


def is_intact(version):
    listed = json.loads((version / "servecore-manifest.json").read_text())["files"]
    digest = hashlib.sha256((version / "model.safetensors").read_bytes()).hexdigest()
    return digest == listed["model.safetensors"]["sha256"]


def scores(weights, ids):
    table = np.zeros((1000, len(weights["w"])), np.float32)
    table[weights["items.ids"]] = weights["items"]
    return (table[ids] * weights["w"]).sum(axis=1)


# This is one test, because each pytest-xdist worker would run a shared fixture again.
def test_every_answer_is_right_through_two_kills_and_a_corrupt_version(tmp_path, run_python):
    printed, log = run_example(tmp_path), (tmp_path / "server.log").read_text()
    traffic = json.loads((tmp_path / "traffic.json").read_text())
    answers, failures = traffic["answers"], traffic["failures"]
    folders = {int(path.name): path for path in (tmp_path / "models/ranker").glob("[0-9]*")}
    weights = {version: load_file(path / "model.safetensors") for version, path in folders.items()}
    served = {answer["version"] for answer in answers}
    hits = [answer for answer in answers if answer["cached"]]

    # Each answer matches the weights of the version that it names, and those weights differ.
    for answer in answers:
        expected = scores(weights[answer["version"]], answer["ids"])
        assert np.float32(answer["scores"]).tobytes() == expected.tobytes(), answer
    assert len({scores(weights[v], np.arange(200)).tobytes() for v in served}) >= 4

    # Several versions had hits, and one worker hit an entry that another worker computed.
    assert len({hit["version"] for hit in hits}) >= 4
    computed = {(a["worker"], a["version"], *a["ids"]) for a in answers if not a["cached"]}
    assert computed
    assert any((hit["worker"], hit["version"], *hit["ids"]) not in computed for hit in hits)

    # A live trainer was killed. Both trainers had published, and the survivor went on training.
    trainer, worker = map(json.loads, (tmp_path / "kills").read_text().splitlines())
    (_, command, at_trainers_death), (killed, _, at_workers_death) = trainer, worker
    assert "trainer.py\x000\0" in command
    published = re.findall(r"trainer (\d) published step \d+ as version (\d+)", printed)
    assert {rank for rank, _ in published} == {"0", "1"}
    late = [int(version) for rank, version in published if rank == "1"][-2:]
    assert min(late) > at_trainers_death
    assert not np.array_equal(*(weights[version]["w"] for version in late))

    # A worker that was answering was killed and replaced, and no other worker failed a request.
    assert re.findall(r"worker (\d+) ended with (\S+)", log) == [(str(killed), "-9")]
    assert killed in {answer["worker"] for answer in answers}
    assert [failure["worker"] for failure in failures] == [killed]
    live = {answer["worker"] for answer in answers} - {killed}
    assert len(live) == 2

    # Both live workers saw the corrupt version, refused it, and served a later one.
    (corrupt,) = (version for version, path in folders.items() if not is_intact(path))
    refusals = re.findall(rf"(\d+) ERROR passing over version {corrupt} .*SHA-256", log)
    assert set(map(int, refusals)) == live
    assert corrupt not in served
    assert f"'ranker' serves versions [{corrupt}]" not in log
    assert corrupt > at_workers_death
    assert {hit["worker"] for hit in hits if hit["version"] > corrupt} == live

    assert f"{len(answers)} answers from {len(served)} versions, {len(hits)} of them" in printed
    assert run_python(FALSIFIED).endswith("[True, False, False, False]")
