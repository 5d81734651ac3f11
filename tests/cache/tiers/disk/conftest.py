import contextlib
import logging

import pytest
from disk_caches import open_cache


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(folder, caplog):
    """Open the folder as a new process would. The test fails if a background thread has a bug."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(open_cache(folder, **options))
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def warnings_logged(caplog):
    return lambda: [record.getMessage() for record in caplog.records if "servecore" in record.name]


@pytest.fixture
def held_back():
    """Keep a cache's writes in its queue for the length of a block."""
    return lambda cache: cache._tiers.disk._write_queue.sending
