"""Finds the manual's snippets, and runs them as a reader would: in order, in the working folder.

- A `python` block runs, and those of one page share their variables. A comment after a `print`, or
  after any other call that prints, is what it must print.
- An `sh` block runs if it has a `servecore` command, but for its `pip` and `make` lines.
  `servecore serve` gets a free port, which then stands for 8000, and runs until the page ends.
- A block that names something in HEAVY is run alone, by other tests. It may use `sc`, and a
  `cache` that the page has made.

As a script: `manual.py PAGE` runs the others, and `manual.py PAGE LINE` the heavy one there.
"""

import ast
import contextlib
import dataclasses
import io
import re
import shlex
import signal
import subprocess
import sys
import tokenize
import traceback
from collections import defaultdict
from pathlib import Path

from waiting import LONG_DEADLINE

import servecore as sc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY = ("cupy", "litserve", "ray", "sentence_transformers")

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_ADDRESS = re.compile(r"(?<=://)[^\s/\"']+|\b(?:\d+(?:\.\d+){3}|localhost)(?::\d+)?")
_DEFAULT_ADDRESS = "127.0.0.1:8000"


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of its first line of code
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def heavy(self):
        """The first of HEAVY that it names, or None."""
        code = _without_comments(self.text) if self.language == "python" else ""
        return next((name for name in HEAVY if re.search(rf"\b{name}\b", code)), None)

    @property
    def runs(self):
        if self.language == "sh":
            return any(command[0] == "servecore" for command in _commands(self.text))
        return self.language == "python"


def blocks(*pages):
    found = []
    for page in pages or PAGES:
        text = page.read_text()
        for match in _FENCE.finditer(text):
            code = re.sub(rf"^{match[1]}", "", match[3], flags=re.MULTILINE)
            found.append(Block(page, text.count("\n", 0, match.start(3)) + 1, match[2], code))
    return found


def needing(*modules):
    return [block for block in blocks() if block.heavy in modules]


def _without_comments(text):
    return re.sub(r"(^| )# .*", "", text, flags=re.MULTILINE)


class Reader(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._variables = {"__name__": "__main__"}
        self._server = None
        self.callback(self._variables.clear)

    def run(self, block):
        if block.language == "python":
            self._run_python(block, self._localized(block, block.text))
            return
        for command in _commands(block.text):
            if command[0] not in ("pip", "make"):
                self._run_command([self._localized(block, word) for word in command])

    def run_alone(self, block):
        self._variables |= {"sc": sc, "cache": self.enter_context(sc.Cache("8MiB"))}
        self.run(block)

    def _localized(self, block, text):
        """Refuse to run anything against a socket that the page did not open."""
        named = set(_ADDRESS.findall(_without_comments(text)))
        others = named - {"127.0.0.1:0", self._server and _DEFAULT_ADDRESS}
        assert not others, f"{block} names {others}. Use port 0 of 127.0.0.1, or a variable."
        return text.replace(_DEFAULT_ADDRESS, self._server.address) if self._server else text

    def _run_command(self, command):
        if command[:2] == ["servecore", "serve"]:
            from serving import Server  # which is slow to import

            flag, models = command[2].split("=")
            assert flag == "--model-repository"
            self._server = self.enter_context(Server(models, *command[3:]))
            return
        program = {
            "servecore": [sys.executable, "-m", "servecore"],
            "python": [sys.executable],
            "curl": ["curl", "--fail", "--noproxy", "*"],
        }[command[0]]
        subprocess.run([*program, *command[1:]], check=True)

    def _run_python(self, block, text):
        source = "\n" * (block.line - 1) + text  # so that a traceback has the page's lines
        printed = defaultdict(list)
        self._variables["print"] = _recording(block.page, printed)
        exec(compile(source, block.page, "exec"), self._variables)
        comments = _comments(source)
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Expr) and (comment := comments.get(node.end_lineno)):
                lines = printed[node.lineno]
                if lines or ast.unparse(node).startswith("print("):
                    where = f"{block.page.name}:{node.lineno}"
                    assert lines == [comment], f"{where} says {comment!r}, but printed {lines}"


def _recording(page, printed):
    """Return a `print` that notes its text under each line of the page that is running."""

    def record(*values, **options):
        print(*values, **options)
        stack = traceback.walk_stack(sys._getframe())
        for line in {line for frame, line in stack if frame.f_code.co_filename == str(page)}:
            printed[line].append(" ".join(map(str, values)))

    return record


def _comments(source):
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return {t.start[0]: t.string[1:].strip() for t in tokens if t.type == tokenize.COMMENT}


def _commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def main(page, line=None):
    def give_up(*_):
        raise TimeoutError("the page hangs")  # Unlike a kill, this stops its server.

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(LONG_DEADLINE)
    with Reader() as reader:
        for block in blocks(Path(page)):
            if str(block.line) == line:
                reader.run_alone(block)
            elif line is None and block.runs and not block.heavy:
                reader.run(block)


if __name__ == "__main__":
    main(*sys.argv[1:])
