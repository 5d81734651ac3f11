import contextlib

import pytest
from ps_jobs import Job
from waiting import DEADLINE

from servecore.ps.client.shards import Shards


@pytest.fixture
def start_job(children):
    with contextlib.ExitStack() as stack:

        def start_job(shards=2, *, in_processes=False, **options):
            return stack.enter_context(
                Job(shards, children=children if in_processes else None, **options)
            )

        yield start_job


@pytest.fixture
def trainer(start_job, tmp_path):
    """The only trainer of two shards."""
    return start_job(trainers=1, checkpoints=tmp_path / "checkpoints").join(0)


@pytest.fixture
def only_the_leader_times_out(monkeypatch):
    """A short timeout limits the wait for the other trainers, and not the round trips around it."""
    ask_each = Shards.ask_each
    monkeypatch.setattr(Shards, "ask_each", lambda self, asks, timeout=None: ask_each(self, asks))
    monkeypatch.setattr("servecore.ps.client.shards._GRACE_SECONDS", DEADLINE)
