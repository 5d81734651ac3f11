"""The progress line that `Coordinator.run` prints after each round."""

import sys

from servecore.fl.records import Round


def show(entry: Round, done: int, rounds: int) -> None:
    selected = len(entry.participants) + len(entry.missing)
    parts = [f"{len(entry.participants)} of {selected} clients", f"{entry.examples:,} examples"]
    parts += [f"{name} {value:.4g}" for name, value in entry.metrics.items()]
    parts.append(f"{entry.seconds:.2f} s")
    if entry.version is not None:
        parts.append(f"version {entry.version}")
    notes = [f"FAILED: {entry.failure}"] if entry.failure else []
    notes += [f"without {client_id}: {why}" for client_id, why in entry.missing.items()]
    line = "; ".join([", ".join(parts), *notes])
    print(f"[{done}/{rounds}] round {entry.number}: {line}", file=sys.stderr, flush=True)
