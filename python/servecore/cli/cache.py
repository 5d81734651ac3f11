"""`servecore cache`: lists, inspects, clears and removes shared caches."""

import argparse
import contextlib
import dataclasses
import json
from typing import Any

from servecore.cache import Cache
from servecore.cache.shared import segment
from servecore.cache.stats import stats_from
from servecore.cache.tiers.redis.invalidation_state import ALL, InvalidationTracker


def _run(args: argparse.Namespace) -> int:
    result = args.action(args.name) if "name" in args else args.action()
    if args.json:
        print(json.dumps(result, indent=2))
    elif isinstance(result, dict):
        for field, value in result.items():
            print(f"{field:<12} {value}")
    else:
        for cache in result:
            print(f"{cache['name']}  {cache['size']} bytes  {cache['entries']} entries")
    return 0


def add_to(commands: Any) -> None:
    cache = commands.add_parser("cache", help="manage this user's shared caches")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    for name, run in {"list": _list, "stats": _stats, "clear": _clear, "unlink": _unlink}.items():
        action = actions.add_parser(name, help=run.__doc__, description=run.__doc__)
        if run is not _list:
            action.add_argument("name", metavar="NAME")
        action.add_argument("--json", action="store_true", help="print JSON")
        action.set_defaults(run=_run, action=run)


def _list() -> list[dict[str, Any]]:
    """list the shared caches"""
    found = []
    for name in segment.names():
        with contextlib.suppress(OSError, ValueError):  # it is another user's, or was just removed
            stats = _stats(name)
            found.append({"name": name, "size": stats["capacity"], "entries": stats["entries"]})
    return found


def _stats(name: str) -> dict[str, Any]:
    """show a cache's counters"""
    store, _ = segment.attach(name)
    return dataclasses.asdict(stats_from(store.counters(None)))


def _clear(name: str) -> dict[str, Any]:
    """remove a cache's entries"""
    store, settings = segment.attach(name)
    if settings.fleet is None:
        store.invalidate(None)
    else:  # mark the invalidation as pending, and the cache's own processes send it to Redis
        InvalidationTracker(store, offset=settings.invalidations_offset).invalidate([ALL])
    store.sweep(None)
    return {"cleared": name}


def _unlink(name: str) -> dict[str, Any]:
    """remove a cache; its memory is freed when its last process ends"""
    if not Cache.unlink(name):
        raise FileNotFoundError(f"there is no shared cache named {name!r}")
    return {"unlinked": name}
