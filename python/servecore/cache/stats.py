"""What a cache, or one memoized function, has counted."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of a cache's counters, or of one model's share of them."""

    capacity: int
    used_bytes: int
    entries: int
    lookups: int
    hits: int
    misses: int
    inserts: int
    rejected: int
    evictions: int
    expirations: int
    errors: int
    lookup_ns: int
    insert_ns: int
    saved_ns: int
    hit_rate: float
    utilization: float


def stats_from(counters: dict[str, int]) -> Stats:
    lookups = counters["hits"] + counters["misses"]
    return Stats(
        **counters,
        lookups=lookups,
        hit_rate=counters["hits"] / lookups if lookups else 0.0,
        utilization=counters["used_bytes"] / counters["capacity"],
    )


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RemoteStats:
    """One process's use of a remote tier."""

    connected: bool
    hits: int
    misses: int
    errors: int  # lookups that failed or found a bad value; they are among the misses
    writes: int
    dropped_writes: int
    queued_bytes: int


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class CacheInfo:
    """One memoized function's counts in this process. `memoize_rows` counts rows."""

    hits: int
    misses: int
    audits: int
    mismatches: int
