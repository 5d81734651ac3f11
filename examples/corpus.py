"""Lines of text to embed, from a file or from Python's own documentation."""

from pathlib import Path
from pydoc_data.topics import topics


class UnreadableTextError(Exception):
    """A file cannot be read, or has no text."""


def file_lines(path: Path) -> list[str]:
    """Returns the distinct non-blank lines of a UTF-8 file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UnreadableTextError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UnreadableTextError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if lines := _distinct_lines(text):
        return lines
    raise UnreadableTextError(f"{path} is empty; give a file with one text on each line")


def python_reference_lines() -> list[str]:
    """Returns the full lines of prose in the language reference that `help()` shows."""
    lines = _distinct_lines("\n".join(topics.values()))
    return [line for line in lines if sum(word.isalpha() for word in line.split()) >= 8]


def _distinct_lines(text: str) -> list[str]:
    stripped = (line.strip() for line in text.splitlines())
    return list(dict.fromkeys(line for line in stripped if line))
