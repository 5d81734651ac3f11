"""Makes a trace from a log that has one request on each line."""

import hashlib
import itertools
from collections.abc import Iterable

import numpy as np

from servecore.cache.trace.format import GRANULE, RECORD, Totals, Trace
from servecore.cache.trace.sampler import Sampler

_LINES_AT_ONCE = 1 << 16
_ENTRY_OVERHEAD = 176  # an entry's header, its model's name, and the description of one array
_MAX_STORED_REQUEST = 1024  # a longer request is stored as its digest


def read_log(lines: Iterable[str], response_size: int, max_size: int) -> Trace:
    """Equal lines are the same request, and all requests cost the same. Blank lines are skipped."""
    sampler, total = Sampler(max_size), 0
    requests = (line.removesuffix("\n") for line in lines if not line.isspace())
    while chunk := [_describe(request) for request in itertools.islice(requests, _LINES_AT_ONCE)]:
        digests, lengths = zip(*chunk, strict=True)
        records = np.zeros(len(chunk), RECORD)
        records["key"] = np.frombuffer(b"".join(digests), "<u8")
        records["granules"] = -(-(_ENTRY_OVERHEAD + np.array(lengths)) // GRANULE)
        records["granules"] += -(-response_size // GRANULE)
        total += len(chunk)
        if not sampler.add(records, Totals(requests=total)):
            break
    return sampler.trace()


def _describe(line: str) -> tuple[bytes, int]:
    if "\0" in line:
        raise ValueError(
            "the file is not a trace, and not a plain log either: it has NUL bytes. If it is "
            "compressed or in UTF-16, convert it first."
        )
    request = line.encode(errors="surrogateescape")
    stored = len(request) if len(request) <= _MAX_STORED_REQUEST else 16
    return hashlib.blake2b(request, digest_size=8).digest(), stored
