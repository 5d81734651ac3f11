"""Finds the code snippets in README.md and docs/, and runs them in order, as a reader would.

- Every `python` block runs, and the blocks of one page share their variables. A comment after a
  `print`, or after any other call that prints, is the text that the call must print.
- An `sh` block runs if it has a `servecore` command. Its `pip` and `make` lines are skipped.
  `servecore serve` runs on a free port until the page ends, and later commands use that port in
  place of 8000, and likewise for `--grpc-port=8001`.
- A block that mentions one of FRAMEWORKS is left out of its page's run. The tests that have that
  framework run the block alone, with `sc` and a `cache` already defined.

Snippets run in the working directory. As a script, `manual.py PAGE` runs a page, and
`manual.py PAGE LINE` runs only the block that starts at that line.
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
FRAMEWORKS = ("cupy", "litserve", "ray", "sentence_transformers")

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_ADDRESS = re.compile(r"(?<=://)[^\s/\"']+|\b(?:\d+(?:\.\d+){3}|localhost)(?::\d+)?")


@dataclasses.dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of its first line of code
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def framework(self):
        """The first of FRAMEWORKS that the block mentions, or None."""
        code = _without_comments(self.text) if self.language == "python" else ""
        return next((name for name in FRAMEWORKS if re.search(rf"\b{name}\b", code)), None)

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
    """Return the blocks that need one of these frameworks."""
    found = [block for block in blocks() if block.framework in modules]
    assert found, f"no snippet uses {modules}"  # pytest would skip a test that has no parameters
    return found


def _without_comments(text):
    return re.sub(r"(^| )# .*", "", text, flags=re.MULTILINE)


class SnippetRunner(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._variables = {"__name__": "__main__"}
        self._addresses = {}  # the page's server, by the address that the page gives it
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
        """Return `text` with the page's server address. Fail if it names any other socket."""
        named = set(_ADDRESS.findall(_without_comments(text)))
        others = named - {"127.0.0.1:0", *self._addresses}
        assert not others, f"{block} names {others}. Use port 0 of 127.0.0.1, or a variable."
        return _ADDRESS.sub(lambda match: self._addresses.get(match[0], match[0]), text)

    def _run_command(self, command):
        if command[:2] == ["servecore", "serve"]:
            from serving import Server  # slow to import, and most pages do not need it

            flag, models = command[2].split("=")
            assert flag == "--model-repository"
            flags = [each for each in command[3:] if each != "--grpc-port=8001"]
            if has_grpc := flags != command[3:]:
                from grpc_serving import Server
            server = self.enter_context(Server(models, *flags))
            self._addresses = {"127.0.0.1:8000": server.address}
            if has_grpc:
                self._addresses["127.0.0.1:8001"] = server.grpc_address
            return
        program = {
            "servecore": [sys.executable, "-m", "servecore"],
            "python": [sys.executable],
            "curl": ["curl", "--fail", "--noproxy", "*"],
        }[command[0]]
        subprocess.run([*program, *command[1:]], check=True)

    def _run_python(self, block, text):
        source = "\n" * (block.line - 1) + text  # keeps the page's line numbers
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
    """Return a `print` that records its text for each line of the page that is on the stack."""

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


def run_page(page, line=None):
    with SnippetRunner() as runner:
        for block in blocks(Path(page)):
            if str(block.line) == line:
                runner.run_alone(block)
            elif line is None and block.runs and not block.framework:
                runner.run(block)


def _time_out(*_):
    raise TimeoutError("the page hangs")  # Unlike a kill, an exception stops the page's server.


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(LONG_DEADLINE)
    run_page(*sys.argv[1:])
