"""Parameter server jobs for tests, with the shards in this process or in child processes.

`peer_timeout` is DEADLINE at both ends, so that a stall of the machine loses nobody.
"""

import contextlib

from waiting import DEADLINE

from servecore import ps


def serve(address="tcp://127.0.0.1:0", peer_timeout=DEADLINE, **options):
    with ps.Server(address, peer_timeout=peer_timeout, **options) as shard:
        yield shard.address


def connect(addresses, rank, **options):
    return ps.Client(
        addresses, rank=rank, **{"timeout": DEADLINE, "peer_timeout": DEADLINE} | options
    )


def give_up_on_dead_shards(client):
    """Make a connected client stop waiting for a shard as soon as its connection closes."""
    object.__setattr__(client._shards.client._settings, "peer_timeout", 0.001)


class Job(contextlib.ExitStack):
    """Starts shards and connects clients to them. With `children`, each shard is a process."""

    def __init__(self, shards=2, *, trainers=2, children=None, **options):
        super().__init__()
        self.trainers = trainers
        options = {"trainers": trainers, "peer_timeout": DEADLINE} | options
        if children:
            self.shards = [children.start(serve, **options) for _ in range(shards)]
            self.addresses = [shard.get() for shard in self.shards]
        else:
            self.shards = [self.enter_context(ps.Server(**options)) for _ in range(shards)]
            self.addresses = [shard.address for shard in self.shards]

    def join(self, rank=None, **options):
        """Connect a trainer, or with no rank an evaluator."""
        return self.enter_context(connect(self.addresses, rank, evaluator=rank is None, **options))

    def join_all(self, **options):
        return [self.join(rank, **options) for rank in range(self.trainers)]

    def waiting_ranks(self):
        """Return the ranks that wait in a step or collective call. The leader must be local."""
        return sorted(self.shards[0]._synchronizer._waiters)
