"""The parameter `servecore.depends_on`: what a model reads from outside its folder."""

import hashlib
import os
import re
from pathlib import Path

from servecore import artifacts
from servecore.errors import InvalidConfig
from servecore.models.config.types import DEPENDS_ON, Config
from servecore.models.files import Snapshot, walk

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


class OutsideDependencies:
    """The files and environment variables that a config lists, as they were when this was made."""

    def __init__(self, config: Config, folder: Path) -> None:
        parameter = config.get("parameters", {}).get(DEPENDS_ON)
        self.are_stated = parameter is not None
        self._folder = folder
        self._paths: list[str] = []
        self._variables: list[str | None] = []
        for item in map(str.strip, (parameter or {}).get("string_value", "").split(",")):
            if match := _VARIABLE.fullmatch(item):
                self._variables.append(os.environ.get(match[1] or match[2]))
            elif item:
                self._paths.append(os.path.expanduser(os.path.expandvars(item)))
                if not (folder / self._paths[-1]).exists():
                    raise InvalidConfig(
                        f"{DEPENDS_ON} lists {item!r}, but {folder / self._paths[-1]} does not "
                        "exist. It takes paths and $VARIABLES, with commas between them."
                    )
        self._files = self._snapshot()
        digests = [(f.path, artifacts.cached_digest(folder / f.path)) for f in self._files.shared]
        self.digest = hashlib.sha256(ascii((self._variables, digests)).encode()).hexdigest()

    def changed_file(self) -> str | None:
        return self._files.first_difference(self._snapshot())

    def _snapshot(self) -> Snapshot:
        stamps = tuple(stamp for path in self._paths for stamp in walk(self._folder, path))
        return Snapshot(config=(), shared=stamps, versions={})
