"""Model files that are passed to `Repository.load` instead of being read from the repository."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from servecore.errors import InvalidRequest
from servecore.models.files import confined


class Upload:
    """The files in a temporary folder, which is deleted when this object is garbage collected.

    Each version loaded from the folder must keep a reference to this object.
    """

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


def _remove(root: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not delete its parent's folder.
        shutil.rmtree(root, ignore_errors=True)
