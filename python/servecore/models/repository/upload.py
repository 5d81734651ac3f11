"""A model's files that came with a load, and are not in the repository."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from servecore.errors import InvalidRequest
from servecore.models.files import confined


class Upload:
    """A temporary folder, which lasts for as long as any version loaded from it."""

    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        root = tempfile.mkdtemp(prefix="servecore-upload-")
        weakref.finalize(self, _remove, root, os.getpid())
        self.folder = Path(root, name)
        for relative, data in files.items():
            try:
                path = confined(self.folder, relative).resolve()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                raise InvalidRequest(f"cannot write the file {relative!r}: {cause}") from None


def _remove(root: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the finaliser
        shutil.rmtree(root, ignore_errors=True)
