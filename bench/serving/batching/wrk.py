"""Closed-loop load from `wrk`: each connection sends its next request when it has an answer.

A run ends only when all that it sent is answered, so it leaves no work for the next run. The
percentiles are wrk's, which count a stall once for each request that it kept from being sent.
"""

import contextlib
import statistics
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path

from bench.harness.processes import HOST
from bench.harness.table import duration
from bench.harness.timing import require

CONNECTIONS = 32
LONGEST_RUN = "120s"
LONGEST_ANSWER = "30s"

_SCRIPT = Path(__file__).with_name("replay.lua")


@dataclass(frozen=True)
class Result:
    requests: float
    per_second: float
    p50: float
    p99: float

    def __str__(self) -> str:
        rate = f"{self.per_second:,.{0 if self.per_second >= 100 else 1}f}/s"
        return f"{rate}, p50 {duration(self.p50)}, p99 {duration(self.p99)}"


class Load(contextlib.ExitStack[None]):
    """A run of wrk that sends `requests`, for at most `seconds`. Closing this kills it."""

    def __init__(
        self,
        port: int,
        requests: Iterable[bytes],
        seconds: float,
        connections: int,
        *,
        repeat: bool = False,
    ) -> None:
        """With `repeat`, the requests start again when they run out."""
        super().__init__()
        file = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.writelines(b"%d\n%b" % (len(request), request) for request in requests)
        file.flush()
        command = ["wrk", "--threads=1", f"--connections={connections}", f"--script={_SCRIPT}"]
        command += [f"--duration={LONGEST_RUN}", f"--timeout={LONGEST_ANSWER}"]
        self._command = [*command, f"http://{HOST}:{port}", "--", file.name, str(seconds)]
        self._command += ["repeat"] * repeat

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True)
        self.enter_context(self._process)
        self.callback(self._process.kill)

    def run(self) -> Result:
        self.start()
        return self.result()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def result(self) -> Result:
        output, _ = self._process.communicate()
        require(self._process.returncode == 0, f"wrk runs, but it said {output}")
        answered, failed, seconds, p50, p99 = map(float, output.splitlines()[-1].split())
        require(seconds and not failed, f"every request gets status 200, but wrk said {output}")
        return Result(answered, answered / seconds, p50, p99)


def median(results: Iterable[Result]) -> Result:
    """Returns the median of each figure."""
    return Result(*map(statistics.median, zip(*map(astuple, results), strict=True)))
