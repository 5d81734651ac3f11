import contextlib

import pytest
from ps_jobs import Job


@pytest.fixture
def start_job(children):
    with contextlib.ExitStack() as stack:

        def start_job(shards=2, *, apart=False, **options):
            return stack.enter_context(Job(shards, children=children if apart else None, **options))

        yield start_job


@pytest.fixture
def trainer(start_job, tmp_path):
    """The only trainer of two shards."""
    return start_job(trainers=1, checkpoints=tmp_path / "checkpoints").join(0)
