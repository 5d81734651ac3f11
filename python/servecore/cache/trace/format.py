"""A trace of requests, and its file. All numbers are little-endian.

    magic(16) version(4) sample_shift(4) requests(8) cost_ns(8) lost(8) cache_size(8) records(8)

The records follow, 32 bytes each. `TraceRecord` in csrc/core/store/trace_ring.h has their fields.
"""

import dataclasses
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAGIC = b"servecore trace\0"
HEADER = struct.Struct("<16sIIQdQQQ")
RECORD = np.dtype(
    [
        ("key", "<u8"),
        ("granules", "<u4"),
        ("cost_ns", "<f4"),
        ("at_ms", "<u4"),
        ("ttl_ms", "<u4"),
        ("model", "<u4"),
        ("cost_is_stated", "<u4"),
    ]
)
GRANULE = 64

_VERSION = 1

Records = NDArray[Any]


class Totals(NamedTuple):
    """Of all the requests, whether they are in the sample or not."""

    requests: int = 0
    cost_ns: float = 0.0
    lost: int = 0  # these came faster than they could be recorded, and are not in the other two


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Trace:
    records: Records
    sample_shift: int  # one key in 2 ** sample_shift has its requests in `records`
    totals: Totals
    cache_size: int = 0  # of the cache that it was recorded on, if any


def sample(records: Records, shift: int) -> Records:
    """Return the records of one key in 2 ** shift. A larger shift gives a subset of them."""
    return records[records["key"] <= np.uint64(2 ** (64 - shift) - 1)] if shift else records


def write_trace(trace: Trace, file: BinaryIO) -> None:
    fields = trace.sample_shift, *trace.totals, trace.cache_size, len(trace.records)
    file.write(HEADER.pack(MAGIC, _VERSION, *fields))
    file.write(trace.records.view(np.uint8).data)


def read_trace(file: BinaryIO) -> Trace:
    header = file.read(HEADER.size).ljust(HEADER.size, b"\xff")
    _, version, shift, requests, cost_ns, lost, cache_size, count = HEADER.unpack(header)
    data = file.read()
    if version != _VERSION and data:
        raise ValueError(f"the trace has format {version}, and this release reads {_VERSION}")
    if len(data) != count * RECORD.itemsize:
        raise ValueError("the trace is cut short or damaged: its length is not what it says")
    records = np.frombuffer(data, RECORD)
    costs = records["cost_ns"]
    if shift >= 64 or requests < count or not np.all((costs >= 0) & (costs < 2**63)):
        raise ValueError("the trace is damaged: it has impossible numbers")
    totals = Totals(requests, cost_ns, lost)
    return Trace(records=records, sample_shift=shift, totals=totals, cache_size=cache_size)
