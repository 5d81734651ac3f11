"""Fixtures for the cache's tests."""

import sys
import uuid

import pytest
from segments import files_of


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def name():
    """A unique name for a shared cache. Afterwards, segments whose names contain it are removed."""
    name = f"test-{uuid.uuid4().hex}"
    yield name
    for path in files_of(name):
        path.unlink()
