"""The statistics of a cache, of its tiers, and of a memoized function."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A snapshot of the counters of a whole cache, or of one model in it."""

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
    """One process's counters for a remote tier."""

    connected: bool
    hits: int
    misses: int
    errors: int  # lookups that failed or found a bad value; each is also counted as a miss
    writes: int
    dropped_writes: int
    queued_bytes: int


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class DiskStats:
    """What a disk tier holds, and one process's counters for it."""

    healthy: bool
    capacity: int
    used_bytes: int  # of all its files
    entries: int
    hits: int
    misses: int
    errors: int  # lookups that failed or found a bad value; each is also counted as a miss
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
