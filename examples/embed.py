"""Embeds lines of text with MiniLM, without and with the cache, singly and in batches.

It ends by embedding the same lines in a second process, from the disk.

The text and the model are real. The repeats are synthetic: lines are drawn from a seeded Zipf
distribution. Exits with 1 if the cache changes an answer, and 2 if the run cannot start.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import batches
import corpus
import minilm
import restart
import servecore as sc
from replay import Run, replay
from zipf import zipf_stream


def show_single_requests(model: minilm.MiniLM, stream: list[str]) -> bool:
    """Sends one line per request. Returns whether the cache left every answer unchanged."""
    cache = sc.Cache("64MiB", policy="learned")

    @cache.memoize(model="minilm")
    def embed(texts: list[str]) -> minilm.Embeddings:
        return model.embed(texts)

    requests = [[line] for line in stream]
    plain, cached = Run(model.embed, requests), Run(embed, requests)
    replay("one line a request", plain, cached)

    print_heading(f"{len(requests):,} requests of one line")
    print_result("no cache", plain, plain)
    print_result("memoize", cached, plain, cache.stats().hit_rate)
    pairs = zip(plain.answers, cached.answers, strict=True)
    wrong = sum(not np.array_equal(expected, answer) for expected, answer in pairs)
    return print_equality(wrong, "exactly equal")


def show_batches(result: batches.Comparison) -> bool:
    """Returns whether both caches left every answer unchanged."""
    plain, rows, floor = result.no_cache, result.rows, result.missed_rows_alone
    print_heading(f"{len(plain.requests):,} requests of {batches.BATCH_SIZE} lines")
    print_result("no cache", plain, plain)
    print_result("memoize: whole requests", result.whole_request, plain, result.request_hit_rate)
    print_result("memoize_rows: each row", rows, plain, result.row_hit_rate)
    print_result("model alone on missed rows", floor, plain)
    print(f"  Row caching took {rows.seconds / floor.seconds:.2f}x the model's time on those rows.")
    return print_equality(result.wrong_answers(), f"equal to within {batches.TOLERANCE:g}")


def show_restart(model: minilm.MiniLM, lines: list[str]) -> bool:
    """Returns whether the second process got the first one's answers."""
    print(f"\n{f'{len(lines):,} lines, with a disk':<32}{'computed':>10}{'time':>14}", flush=True)
    first, second = restart.compare(model, lines)
    for name, outcome in (("this process", first), ("a second process", second)):
        print(f"  {name:<30}{outcome.lines_computed:>10,}{outcome.seconds * 1e3:>11.1f} ms")
    return print_equality(len(lines) * (first.fingerprint != second.fingerprint), "exactly equal")


def print_equality(wrong: int, equal: str) -> bool:
    print(f"  {wrong:,} answers DIFFER." if wrong else f"  Every answer is {equal}.", flush=True)
    return not wrong


def print_heading(title: str) -> None:
    print(f"\n{title:<32}{'hit rate':>10}{'per request':>14}{'speed-up':>10}")


def print_result(name: str, run: Run, baseline: Run, hit_rate: float | None = None) -> None:
    hits = "-" if hit_rate is None else f"{hit_rate:.1%}"
    speed_up = baseline.seconds / run.seconds
    print(f"  {name:<30}{hits:>10}{run.seconds_per_request * 1e3:>11.2f} ms{speed_up:>9.2f}x")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help="UTF-8 text, one request a line (default: Python's language reference)",
    )
    parser.add_argument(
        "--requests", type=count, default=1500, help="requests of one line (default: %(default)s)"
    )
    parser.add_argument(
        "--batches", type=count, default=50, help="requests of many lines (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="seed of the request stream (default: %(default)s)"
    )
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    try:
        lines = corpus.file_lines(args.file) if args.file else corpus.python_reference_lines()
        print(f"Loading {minilm.NAME} (a 90 MB download the first time)", flush=True)
        model = minilm.MiniLM()
    except (corpus.UnreadableTextError, minilm.DownloadError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    source = args.file or "Python's language reference"
    print(f"Drawing from {len(lines):,} distinct lines of {source}.")
    print(f"The repeats are synthetic (Zipf, seed {args.seed}): your traffic sets your hit rate.")
    stream = zipf_stream(lines, args.requests, seed=args.seed)
    equal = show_single_requests(model, stream)
    equal &= show_batches(batches.compare(model, lines, count=args.batches, seed=args.seed))
    equal &= show_restart(model, list(dict.fromkeys(stream)))
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
