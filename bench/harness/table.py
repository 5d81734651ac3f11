"""The results table: its rows, and how they are printed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str
    peer: str
    ratio: str
    target: str = "-"
    met: bool | None = None  # None for a figure that is reported without a target.


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float

    def __str__(self) -> str:
        return f"{duration(self.seconds)} ({self.name})"


def speed_up(measure: str, ours: float, peer: Timing, *, at_least: float | None = None) -> Row:
    """Returns a row that says how many times faster servecore is than `peer`."""
    ratio = peer.seconds / ours
    cells = (measure, duration(ours), str(peer), f"{ratio:.2f}x as fast")
    if at_least is None:
        return Row(*cells)
    return Row(*cells, f">= {at_least:g}x", ratio >= at_least)


def overhead(measure: str, ours: float, floor: Timing, *, at_most: float | None = None) -> Row:
    """Returns a row that says how many times longer servecore takes than `floor`."""
    ratio = ours / floor.seconds
    cells = (measure, duration(ours), str(floor), f"{ratio:.2f}x as long")
    if at_most is None:
        return Row(*cells)
    return Row(*cells, f"<= {at_most:g}x", ratio <= at_most)


def scaling(measure: str, ours: Sequence[float], control: Sequence[float]) -> Row:
    """Returns a row that compares what a second worker gains us with what it gains the control.

    Each pair is the time per operation with one worker, and with two.
    """
    gain, possible = ours[0] / ours[1], control[0] / control[1]
    cells = (f"{duration(ours[1])}, gains {gain:.2f}x", f"gains {possible:.2f}x (control)")
    return Row(measure, *cells, f"{gain / possible:.2f}x", ">= 0.9x", gain / possible >= 0.9)


def duration(seconds: float) -> str:
    if seconds < 1e-6:
        return f"{seconds * 1e9:.0f} ns"
    if seconds < 1e-3:
        return f"{seconds * 1e6:.2f} µs"
    return f"{seconds * 1e3:.2f} ms"


def byte_size(count: float) -> str:
    if count < KIB:
        return f"{count:.0f} B"
    return f"{count / KIB:.4g} KiB" if count < MIB else f"{count / MIB:.4g} MiB"


def render(rows: Iterable[Row]) -> str:
    """Returns aligned Markdown, which reads well in a terminal and pastes into the docs."""
    verdicts = {True: "met", False: "MISSED", None: "-"}
    lines = [["measure", "ours", "peer", "ratio", "target", "result"]]
    lines += [[r.measure, r.ours, r.peer, r.ratio, r.target, verdicts[r.met]] for r in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
