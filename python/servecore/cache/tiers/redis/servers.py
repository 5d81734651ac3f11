"""Routes each command to the server that holds its key: a single server, or a node of a cluster.

redis-py's own cluster client retries, sleeps and rediscovers the cluster inside a call. Here a
request makes one attempt, and a background thread does all the recovery.
"""

import itertools
import re
import ssl
from collections.abc import Sequence
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, NoPermissionError

from servecore.cache.tiers.redis.node import Command, Node, RoundTrip
from servecore.cache.tiers.redis.settings import Redis, connection_options

UNREACHABLE = ConnectionError("the server is unreachable")


class Servers:
    """All the nodes of one remote tier. It is also the `Storage` of the tier's write queue."""

    def __init__(self, settings: Redis) -> None:
        self._options = connection_options(settings)
        self._seed = Node(self._options)
        self._nodes = {self._seed.address: self._seed}
        self._owners: list[Node] = []  # the node for each hash slot; empty unless this is a cluster
        self._slot_map_is_stale = True
        self._map_reads = itertools.count()

    def connect(self, name: bytes) -> None:
        """Raise PermissionError if the server refuses us, or access to the key `name`, for good.

        A server that is merely unreachable is marked as failing, and is tried again later.
        """
        connection, _ = self._seed.take_connection()
        try:
            connection.send_command("HLEN", name)
            connection.read_response()
        except Exception as error:
            if _is_permanent(error, self._options):
                raise PermissionError(
                    f"cannot use the remote cache at {self._seed.address}: "
                    f"{self._seed.describe(error)}"
                ) from None
            elif not isinstance(error, redis.ResponseError):
                return self._seed.fail(error)
        self._seed.release_connection(connection)
        self._read_slot_map(self._seed)

    def owner(self, name: bytes) -> Node:
        return self._owners[key_slot(name)] if self._owners else self._seed

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Return a reply or an exception for each command, after one round trip to each node."""
        if not self._owners:
            return self._replies(self._seed, commands, self._start(self._seed, commands))
        indices: dict[Node, list[int]] = {}
        for index, command in enumerate(commands):
            indices.setdefault(self.owner(command[1]), []).append(index)
        by_node = {node: [commands[index] for index in found] for node, found in indices.items()}
        started = {node: self._start(node, group) for node, group in by_node.items()}
        replies: list[Any] = [None] * len(commands)
        for node, round_trip in started.items():
            found = self._replies(node, by_node[node], round_trip)
            for index, reply in zip(indices[node], found, strict=True):
                replies[index] = reply
        return replies

    def allows(self, command: Command) -> bool | None:
        """Run a command to see if the server has it and permits it. None if it is unreachable."""
        round_trip = self._start(self.owner(command[1]), [command])
        if round_trip is None or (replies := round_trip.replies()) is None:
            return None
        reply = replies[0]
        return not (isinstance(reply, Exception) and _is_permanent(reply, self._options))

    def set_many(self, entries: list[tuple[bytes, bytes, int]]) -> list[bool]:
        commands = [(b"SET", name, value, b"PX", b"%d" % ttl_ms) for name, value, ttl_ms in entries]
        return [reply == b"OK" for reply in self.run(commands)]

    def delete_many(self, names: list[bytes]) -> list[bool | None]:
        replies = self.run([(b"DEL", name) for name in names])
        return [None if isinstance(reply, Exception) else reply == 1 for reply in replies]

    def transact(self, commands: Sequence[Command]) -> list[Any] | Exception:
        """Run commands that all use one key, atomically and at most once."""
        node, asking = self.owner(commands[0][1]), list[Command]()
        for _ in range(2):
            if node.is_failing:
                break
            whole = [*asking, (b"MULTI",), *commands, (b"EXEC",)]
            if (replies := RoundTrip(node, whole, may_retry=False).replies()) is None:
                break
            results = replies[-1] if type(replies[-1]) is list else replies
            error = next((reply for reply in results if isinstance(reply, Exception)), None)
            if error is None:
                return results
            if not isinstance(error, AskError):
                node.warn("refuses to exchange invalidations", error)
                return error
            node, asking = self._redirected(node, error), [(b"ASKING",)]
        return UNREACHABLE

    def recover(self) -> None:
        """Probe the failed nodes, and read the cluster's slot map again if it is stale."""
        in_use = set(self._owners) or {self._seed}
        if failed := [node for node in in_use if node.is_failing]:
            self._slot_map_is_stale = True
        for node in failed:
            node.probe()
        if self._slot_map_is_stale:
            known = list(self._nodes.values())
            known = [node for node in known if not node.is_failing] or known
            self._read_slot_map(known[next(self._map_reads) % len(known)])

    def are_healthy(self) -> bool:
        return not any(node.is_failing for node in set(self._owners) or {self._seed})

    def disconnect(self) -> None:
        for node in list(self._nodes.values()):
            node.disconnect()

    @staticmethod
    def _start(node: Node, commands: Sequence[Command]) -> RoundTrip | None:
        return None if node.is_failing else RoundTrip(node, commands)

    def _replies(
        self, node: Node, commands: Sequence[Command], round_trip: RoundTrip | None
    ) -> list[Any]:
        """Return the replies of a round trip, following each cluster redirection once."""
        if round_trip is None or (replies := round_trip.replies()) is None:
            return [UNREACHABLE] * len(commands)
        moved: dict[Node, list[int]] = {}
        for index, reply in enumerate(replies):
            if isinstance(reply, AskError):
                moved.setdefault(self._redirected(node, reply), []).append(index)
            elif is_failure(reply):
                self._slot_map_is_stale = True
                node.warn("refuses commands", reply)
        for target, indices in moved.items():
            asked = [step for index in indices for step in ((b"ASKING",), commands[index])]
            if (again := self._start(target, asked)) and (second := again.replies()):
                for index, reply in zip(indices, second[1::2], strict=True):
                    replies[index] = reply
        return replies

    def _redirected(self, source: Node, error: AskError) -> Node:
        self._slot_map_is_stale |= isinstance(error, MovedError)
        return self._node_at(source, error.host, error.port)

    def _node_at(self, source: Node, host: str, port: int) -> Node:
        """Return the node at an address that `source` gave. No host means the host of `source`."""
        if host in ("", "?"):
            host = source.address.rpartition(":")[0]
        node = Node(self._options | {"host": host, "port": port})
        return self._nodes.setdefault(node.address, node)

    def _read_slot_map(self, source: Node) -> None:
        if (replies := RoundTrip(source, [(b"CLUSTER", b"SLOTS")]).replies()) is None:
            return
        self._slot_map_is_stale = False
        if type(replies[0]) is not list or not replies[0]:
            return
        owners = [source] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, (host, port, *_), *_ in replies[0]:
            node = self._node_at(source, (host or b"").decode(), port)
            owners[first : last + 1] = [node] * len(owners[first : last + 1])
        self._owners = owners


def is_failure(reply: object) -> bool:
    """Whether a reply says that the server failed, and not that a key has the wrong type."""
    return isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE")


def _is_permanent(error: Exception, options: dict[str, Any]) -> bool:
    """Whether an error at start-up is a mistake in the settings, which no retry would fix."""
    if isinstance(error, redis.AuthenticationError | NoPermissionError):
        return True
    # A missing certificate is a mistake, but a missing Unix socket may still appear.
    if isinstance(error.__context__, FileNotFoundError):
        return "path" not in options
    if isinstance(error, redis.ResponseError):
        return bool(re.search("DB index|SELECT is not allowed|unknown command", str(error)))
    return isinstance(error.__context__, ssl.SSLCertVerificationError)
