"""The request counts that `Repository.stats` reports."""

import os
import time
from pathlib import Path

import numpy as np
from waiting import DEADLINE

CACHED = "response_cache { enable: true }"


def test_stats_count_hits_as_successes_and_rows_only_when_run(serve_spied, cache):
    repo = serve_spied(f"max_batch_size: 8 {CACHED}", cache=cache)
    assert repo.stats()["m", 1].last_request is None
    before = time.time()
    for rows in (3, 3, 3, 2):
        repo.infer("m", {"x": np.ones((rows, 1), np.float32)})
    stats = repo.stats()["m", 1]
    assert (stats.successes, stats.hits, stats.misses) == (4, 2, 2)
    assert (stats.executions, stats.inferences) == (2, 5)
    assert before - 1 < stats.last_request < time.time() + 1


def test_stats_outlast_a_reload(serve_spied, ask):
    repo = serve_spied()
    ask(repo)
    repo.load("m").result(DEADLINE)
    ask(repo)
    assert repo.stats()["m", 1].successes == 2


def test_repositories_with_one_stats_dir_each_report_the_total(serve_spied, tmp_path, ask):
    first, second = (serve_spied(stats_dir=tmp_path / "stats") for _ in range(2))
    for repo in (first, second, second):
        ask(repo)
    assert first.stats()["m", 1].successes == second.stats()["m", 1].successes == 3
    second.close()
    assert first.stats()["m", 1].successes == 3


def test_a_stats_dir_does_not_grow_with_each_version(serve_spied, folder, tmp_path):
    repo = serve_spied(stats_dir=tmp_path / "stats")
    for version in range(2, 25):
        folder.write(f"m/{version}/data", "")
        repo.load("m").result(DEADLINE)
    assert len(os.listdir(tmp_path / "stats")) < 20


def test_a_stats_dir_costs_no_descriptor_for_each_model(folder, tmp_path):
    for number in range(5):
        folder.add(f"m{number}")
    stats = tmp_path / "stats"
    assert len(folder.open(stats_dir=stats).stats()) == 5
    assert [fd for fd in Path("/proc/self/fd").iterdir() if stats in fd.resolve().parents] == []
