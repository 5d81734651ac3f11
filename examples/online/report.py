"""Prints a summary of the traffic, and checks it for wrong answers and unexpected failures."""

from pathlib import Path

import numpy as np
from traffic import Answer, Traffic
from trainer import true_scores

import servecore as sc


def check_traffic(models: Path, traffic: Traffic, *, killed: int, corrupt: int) -> bool:
    answers = traffic.answers
    versions = sorted({answer.version for answer in answers})
    hits = sum(answer.cached for answer in answers)
    print(f"\n{len(answers)} answers from {len(versions)} versions, {hits} of them cached")
    for version in versions[0], versions[-1]:
        errors = [a.scores - true_scores(a.ids) for a in answers if a.version == version]
        print(f"Mean error of version {version}: {np.abs(errors).mean():.3f}")
    on_killed = sum(failure.worker == killed for failure in traffic.failures)
    print(f"Failures on the killed worker: {on_killed}")
    intact = [answer for answer in answers if answer.version != corrupt]
    faults = {
        "Failures on any other": len(traffic.failures) - on_killed,
        "Answers from the corrupt version": len(answers) - len(intact),
        "Answers unlike an uncached run": count_wrong(models, intact),
    }
    for name, count in faults.items():
        print(f"{name}: {count}")
    return not any(faults.values())


def count_wrong(models: Path, answers: list[Answer]) -> int:
    wrong = 0
    with sc.Repository(models, control="explicit") as repo:  # It has no cache.
        for version in {answer.version for answer in answers}:
            only = {"version_policy": {"specific": {"versions": [version]}}}
            repo.load("ranker", config=only).result()
            for answer in (answer for answer in answers if answer.version == version):
                scores = repo.infer("ranker", {"ids": np.array(answer.ids)})["scores"]
                wrong += not np.array_equal(scores, np.array(answer.scores, np.float32))
    return wrong
