"""The rules of single flight, for one key or a batch of rows, in a thread or a task.

1. A caller leads a flight for each of its missing keys that no other caller is computing,
   or only one of lower priority.
2. It finishes that flight before it waits for the flights that have its other keys. Two
   overlapping batches therefore never wait for each other.
3. If a wait would deadlock, the caller computes those keys itself, in a private flight.
4. A leader's error is raised in a follower only if the follower wanted every key of that flight.
   Otherwise the error may have come from a row that the follower did not ask for.
5. If a key is still missing, because its leader was cancelled or ran out of time for example, the
   caller starts again.
"""

from collections.abc import Collection
from typing import Protocol

from servecore._core import Key
from servecore.cache.singleflight.flight import NO_URGENCY, Flight, Urgency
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


def single_flight(
    miss: Miss, in_task: bool, private_keys: Collection[Key] = (), urgency: Urgency = NO_URGENCY
) -> Steps[None]:
    """Obtain an answer for every missing key. `in_task` says whether the driver is `run_async`.

    With `private_keys`, compute those alone, whoever else is computing them.
    """
    while keys := private_keys or miss.missing:
        flight = Flight(in_task, urgency)
        try:
            with flight:
                others = flight.take_keys(keys, keys is private_keys)
                if flight.keys:
                    yield from miss.lead(flight)
        except BaseException:
            flight.finish()  # again, in case a signal handler's exception cut `__exit__` short
            raise
        if private_keys or not (others or miss.missing):
            return
        for other, their_keys in others.items():
            if not (yield Step(other.wait, other.async_wait, urgency.deadline)):
                yield from single_flight(miss, in_task, their_keys, urgency)
            elif other.error is not None and len(their_keys) == len(other.keys):
                yield other.raise_error  # as a step, since it may be a StopIteration
            else:
                miss.follow(other, their_keys)
