"""Names that no other test uses, and whose segments never outlive the test."""

import sys
import uuid
from pathlib import Path

import pytest

# On the path, and not fixtures, because other processes import these modules too.
sys.path.append(str(Path(__file__).with_name("support")))


@pytest.fixture
def name():
    """A test may also use any name that starts with this one."""
    from segments import files_of

    name = f"test-{uuid.uuid4().hex}"
    yield name
    for path in files_of(name):
        path.unlink()
