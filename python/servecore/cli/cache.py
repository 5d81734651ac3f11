"""`servecore cache`: lists, inspects, records, clears and removes shared and disk caches."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import sys
import threading
from typing import Any

from servecore import _core
from servecore.cache import Cache
from servecore.cache.shared import segment
from servecore.cache.size import format_size, parse_size
from servecore.cache.stats import stats_from
from servecore.cache.tiers.redis.invalidation_state import InvalidationTracker
from servecore.cache.tiers.sealing import ALL
from servecore.cache.trace.recorder import record
from servecore.cache.trace.sampler import DEFAULT_MAX_SIZE
from servecore.cli.table import print_table


def add_to(commands: Any) -> None:
    cache = commands.add_parser("cache", help="manage this user's shared and disk caches")
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    for run in (_list, _stats, _record, _clear, _unlink):
        action = actions.add_parser(run.__name__[1:], help=run.__doc__, description=run.__doc__)
        if run in (_stats, _clear):
            action.add_argument("name", metavar="NAME", help="a shared cache, or a disk's folder")
        elif run is not _list:
            action.add_argument("name", metavar="NAME")
        if run is _stats:
            action.add_argument("--models", action="store_true", help="add the models to the JSON")
        if run is _record:
            action.add_argument("--output", metavar="FILE", help="default: NAME.trace")
            action.add_argument("--seconds", type=float, help="default: until Ctrl-C or SIGTERM")
            action.add_argument(
                "--max-size", metavar="SIZE", default=DEFAULT_MAX_SIZE, help="default: %(default)s"
            )
        action.add_argument("--json", action="store_true", help="print JSON")
        action.set_defaults(run=_run, action=run)


def _run(args: argparse.Namespace) -> int:
    result = args.action(args)
    if args.json:
        print(json.dumps(result, indent=2))
    elif isinstance(result, dict):
        models = result.pop("models", None)
        for field, value in result.items():
            print(f"{field:<12} {value}")
        if models:
            _print_models(models)
    else:
        for cache in result:
            print(f"{cache['name']}  {cache['size']} bytes  {cache['entries']} entries")
    return 0


def _list(_: argparse.Namespace) -> list[dict[str, Any]]:
    """list the shared caches"""
    found = []
    for name in segment.names():
        with contextlib.suppress(OSError, ValueError):  # it is another user's, or was just removed
            stats = segment.attach(name)[0].counters(None)
            found.append({"name": name, "size": stats["capacity"], "entries": stats["entries"]})
    return found


def _stats(args: argparse.Namespace) -> dict[str, Any]:
    """show a cache's counters, and each model's"""
    if _is_folder(args.name):
        from servecore.cache.tiers.disk import admin

        if args.models:
            raise ValueError("--models needs a shared cache: a disk does not store models' names")
        return admin.stats(args.name)
    store, _ = segment.attach(args.name)
    stats = dataclasses.asdict(stats_from(store.counters(None)))
    return stats if args.json and not args.models else stats | {"models": _models(store)}


def _is_folder(name: str) -> bool:
    """A shared cache goes before a folder of the same name, which "./NAME" still reaches."""
    return "/" in name or (os.path.isdir(name) and name not in segment.names())


def _models(store: _core.Store) -> list[dict[str, Any]]:
    """The models that the cache has no separate counters for count as one, which has no name."""
    models = [
        {"name": None if name is None else name.decode(errors="replace")}
        | dataclasses.asdict(stats_from(counters))
        for name, counters in store.model_counters()
    ]
    return sorted(models, key=lambda model: (-model["saved_ns"], model["name"] or ""))


def _print_models(models: list[dict[str, Any]]) -> None:
    rows = [["model", "entries", "bytes", "hit rate", "time saved"]]
    for model in models:
        name = "(others)" if model["name"] is None else model["name"]
        rows.append(
            [
                name if name.isprintable() else repr(name),
                f"{model['entries']:,}",
                format_size(model["used_bytes"]),
                f"{model['hit_rate']:.1%}",
                f"{model['saved_ns'] / 1e9:,.3f} s",
            ]
        )
    print()
    print_table(rows, left=0)


def _record(args: argparse.Namespace) -> dict[str, Any]:
    """record a cache's traffic, for `servecore simulate`"""
    if args.seconds is not None and not 0 <= args.seconds < threading.TIMEOUT_MAX:
        raise ValueError(f"--seconds must be 0 or more, not {args.seconds}")
    store, _ = segment.attach(args.name)
    path = args.output or f"{args.name}.trace"
    # A shell starts a background job with SIGINT ignored.
    ending = signal.SIGINT, signal.SIGTERM
    previous = {number: signal.signal(number, signal.default_int_handler) for number in ending}
    try:
        with (
            record(store, path, parse_size(args.max_size, "--max-size")) as is_full,
            contextlib.suppress(KeyboardInterrupt),
        ):
            print(f"Recording {args.name}. Ctrl-C ends it, and writes {path}.", file=sys.stderr)
            is_full.wait(args.seconds)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return {"recorded": path}


def _clear(args: argparse.Namespace) -> dict[str, Any]:
    """remove a cache's entries"""
    from servecore.cache.tiers.disk import admin

    if _is_folder(args.name):
        admin.clear(args.name)
        return {"cleared": args.name}
    store, settings = segment.attach(args.name)
    if settings.disk is not None and os.path.isdir(settings.disk):
        admin.clear(settings.disk)  # or else it would fill the memory again
    if settings.fleet is None:
        store.invalidate(None)
    else:  # mark the invalidation as pending, and the cache's own processes send it to Redis
        InvalidationTracker(store, offset=settings.invalidations_offset).invalidate([ALL])
    store.sweep(None)
    return {"cleared": args.name}


def _unlink(args: argparse.Namespace) -> dict[str, Any]:
    """remove a cache; its memory is freed when its last process ends"""
    if not Cache.unlink(args.name):
        raise FileNotFoundError(f"there is no shared cache named {args.name!r}")
    return {"unlinked": args.name}
