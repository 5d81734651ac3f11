"""Notices a call whose key no longer describes it, so that its answer is not stored."""

from collections.abc import Callable
from typing import Any

from servecore.cache.memoize.call_site import CallSite

IsCurrent = Callable[[], bool]


def watch_call(
    site: CallSite,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    digest: Callable[[], object] | None,
) -> IsCurrent | None:
    """Return a test of whether a call is as it was looked up, or None if nothing is to be tested.

    Call this straight after the lookup, in the same thread. `digest` hashes the call's arguments.
    Give it if the caller runs while the function does, and so may change them.
    """
    same_dependencies = None
    if site.dependencies is not None:
        same_dependencies = site.dependencies.unchanged(site.spec.instance_in(args, kwargs))
    return same_dependencies if digest is None else watch_digest(digest, same_dependencies)


def watch_digest(digest: Callable[[], object], same_dependencies: IsCurrent | None) -> IsCurrent:
    """Return a test that `digest` is as it is now, and that `same_dependencies` holds."""
    before = digest()

    def is_current() -> bool:
        try:
            return (same_dependencies is None or same_dependencies()) and digest() == before
        except Exception:  # an argument can no longer be hashed, or the cache was closed
            return False

    return is_current
