"""The parameter server on a real local Ray."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import servecore as sc
from servecore import ps, rpc


@pytest.fixture
def run(local_ray):
    from servecore.ps.ray import run

    return run


def training(fault=lambda trainer: None):
    def train(trainer):  # Nested, so that Ray pickles it by value.
        start = trainer.global_step
        items = trainer.table("items", dim=4, optimizer=ps.Adam(0.1))
        while (step := trainer.global_step) < 12:
            ids = np.random.default_rng([step, trainer.rank]).integers(50, size=20)
            items.push(ids, items.pull(ids) + 1)
            if trainer.step() % 4 == 0:
                trainer.checkpoint("last")
            if step == 9 and not start and trainer.rank == 1:
                fault(trainer)
        return trainer.rank, start, items.pull(np.arange(50)).tobytes()

    return train


def test_the_job_restarts_from_its_checkpoint_after_any_failure(run, tmp_path):
    def kill_the_trainer(trainer):
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_a_shard(trainer):
        siblings = Path(f"/proc/{os.getppid()}/task").glob("*/children")
        pids = [pid for children in siblings for pid in children.read_text().split()]
        shards = [p for p in pids if "_Worker.serve" in Path(f"/proc/{p}/cmdline").read_text()]
        os.kill(int(shards[0]), signal.SIGKILL)

    whole = run(training(), trainers=2, checkpoints=tmp_path / "whole", insecure=True)
    weights = whole[0][2]
    assert whole == [(0, 0, weights), (1, 0, weights)]
    for fault in (kill_the_trainer, kill_a_shard):
        results = run(training(fault), trainers=2, shards=2, checkpoints=tmp_path / fault.__name__)
        assert results == [(0, 8, weights), (1, 8, weights)]


@pytest.mark.parametrize(("error", "attempts"), [(KeyError, 2), (sc.InvalidRequest, 1)])
def test_the_trainers_own_error_is_raised_in_the_end(run, tmp_path, error, attempts):
    def train(trainer):
        if trainer.rank:
            (tmp_path / str(os.getpid())).touch()
            raise error("the cause")
        trainer.step()

    with pytest.raises(error, match="the cause"):
        run(train, trainers=2, max_restarts=1)
    assert len(os.listdir(tmp_path)) == attempts


def test_a_job_that_does_not_fit_says_so(run):
    with pytest.raises(rpc.Timeout, match=r"no room for .*GPU"):
        run(print, trainers=1, trainer_resources={"GPU": 64}, timeout=0.5)
