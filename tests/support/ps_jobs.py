"""Shards for tests, in this process or in others."""

import contextlib

from servecore import ps


def serve(address="tcp://127.0.0.1:0", **options):
    with ps.Server(address, **options) as shard:
        yield shard.address
        yield shard.wait(60)


class Job(contextlib.ExitStack):
    """With `children`, each shard is a process."""

    def __init__(self, shards=2, *, trainers=2, children=None, **options):
        super().__init__()
        self.trainers, options = trainers, {"trainers": trainers, "peer_timeout": 3} | options
        if children:
            self.shards = [children.start(serve, **options) for _ in range(shards)]
            self.addresses = [shard.get() for shard in self.shards]
        else:
            self.shards = [self.enter_context(ps.Server(**options)) for _ in range(shards)]
            self.addresses = [shard.address for shard in self.shards]

    def join(self, rank=None, **options):
        options = {"rank": rank, "evaluator": rank is None, "timeout": 50} | options
        return self.enter_context(ps.Client(self.addresses, **options))

    def join_all(self, **options):
        return [self.join(rank, **options) for rank in range(self.trainers)]
