"""The rules of single flight, for one key or a batch of rows, in a thread or a task.

1. A caller leads a flight for each of its missing keys that no other caller is computing.
2. It finishes that flight before it waits for the flights that have its other keys. Two
   overlapping batches therefore never wait for each other.
3. If a wait would deadlock, the caller computes those keys itself, in a private flight.
4. A leader's error is raised in a follower only if the follower wanted every key of that flight.
   Otherwise the error may have come from a row that the follower did not ask for.
5. If a key is still missing, because its leader was cancelled for example, the caller starts again.
"""

from collections.abc import Collection
from typing import Protocol

from servecore._core import Key
from servecore.cache.singleflight.flight import Flight
from servecore.cache.singleflight.steps import Step, Steps


class Miss(Protocol):
    """What one call did not find in the cache, and how to obtain it."""

    @property
    def missing(self) -> Collection[Key]:
        """The keys that have no answer yet."""

    def lead(self, flight: Flight) -> Steps[None]:
        """Obtain the answers for `flight.keys`, and put them in `flight.answers` for followers."""

    def follow(self, flight: Flight, keys: list[Key]) -> None:
        """Take the answers for `keys` from another caller's flight, as far as it has them."""


def single_flight(miss: Miss, *, in_task: bool) -> Steps[None]:
    """Obtain an answer for every missing key. `in_task` says whether the driver is `run_async`."""
    wanted = set(miss.missing)
    while miss.missing:
        others = yield from _lead(miss, miss.missing, in_task, private=False)
        for other, keys in others.items():
            if not (yield Step(other.wait, other.async_wait)):
                yield from _lead(miss, keys, in_task, private=True)
            elif other.error is not None and wanted.issuperset(other.keys):
                yield Step(other.raise_error, other.raise_error)  # it may be a StopIteration
            else:
                miss.follow(other, keys)


def _lead(
    miss: Miss, keys: Collection[Key], in_task: bool, *, private: bool
) -> Steps[dict[Flight, list[Key]]]:
    """Compute the keys that no other flight has, and return the flights that have the rest."""
    flight = Flight(in_task)
    try:
        with flight:
            others = flight.take_keys(keys, private)
            if flight.keys:
                yield from miss.lead(flight)
            return others
    finally:
        flight.finish()  # again, in case an exception from a signal handler cut `__exit__` short
