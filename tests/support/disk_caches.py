"""Helpers for the tests of the disk tier."""

import contextlib
import os
import sqlite3
from pathlib import Path

import numpy as np

import servecore as sc

DATABASE = "servecore-cache.sqlite"
NEVER = 3600  # as `sync_seconds`, so that a cache learns nothing by polling


def open_cache(path, *, memory="256KiB", size="64MiB", sync_seconds=0.1, **options):
    return sc.Cache(memory, disk=sc.Disk(path, size=size, sync_seconds=sync_seconds), **options)


def vector(number, size=1536):
    return np.arange(size // 4, dtype=np.int32) + number


def fill(cache, numbers, size=1536, **identity):
    for number in numbers:
        cache.put(cache.key(number, **{"model": "m"} | identity), vector(number, size))
    return cache.flush(60)


def found(cache, numbers, size=1536, **identity):
    """Return the numbers that hit. Every hit must be right."""
    hits = []
    for number in numbers:
        if (answer := cache.get(cache.key(number, **{"model": "m"} | identity))) is not None:
            assert np.array_equal(answer, vector(number, size))
            hits.append(number)
    return hits


def bytes_in(folder):
    total = 0
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            total += entry.stat().st_size
    return total


def query(folder, sql):
    with contextlib.closing(sqlite3.connect(Path(folder, DATABASE))) as db, db:
        return db.execute(sql).fetchall()


def assert_consistent(folder):
    assert query(folder, "PRAGMA integrity_check") == [("ok",)]
    assert query(folder, "SELECT entries FROM state") == query(
        folder, "SELECT count(*) FROM entries"
    )
    assert query(folder, "SELECT id FROM uses WHERE id NOT IN (SELECT id FROM entries)") == []
