"""Virtual environments for peers whose pinned dependencies conflict with this project's."""

import importlib.metadata
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
INSTALL_SECONDS = 900


class PeerUnavailableError(Exception):
    """A peer cannot be installed or started on this machine."""


def install(home: Path, requirement: str, set_up: Callable[[], None] = lambda: None) -> None:
    """Installs `requirement` in a venv at `home` and calls `set_up`, unless already done."""
    _install(home / "installed", [requirement], set_up)


def add_packages(home: Path, requirement: str, packages: Iterable[str]) -> None:
    """Adds this environment's versions of `packages` to the venv that holds `requirement`."""
    pins = [f"{package}=={importlib.metadata.version(package)}" for package in packages]
    _install(home / "added", [requirement, *pins], lambda: None)  # The peer's own pins still hold.


def _install(stamp: Path, requirements: list[str], set_up: Callable[[], None]) -> None:
    home, names = stamp.parent, " ".join(requirements)
    contents = f"{names} {PYTHON_VERSION}"
    if stamp.is_file() and stamp.read_text() == contents:
        return
    print(f"installing {names} into {home}", file=sys.stderr)
    pip = [str(home / "bin" / "python"), "-m", "pip", "install", "--quiet", *requirements]
    try:
        for command in ([sys.executable, "-m", "venv", str(home)], pip):
            subprocess.run(command, stdout=sys.stderr, check=True, timeout=INSTALL_SECONDS)
        set_up()
    except (OSError, subprocess.SubprocessError) as error:
        print(error, file=sys.stderr)
        raise PeerUnavailableError(f"{names} could not be installed") from error
    stamp.write_text(contents)
