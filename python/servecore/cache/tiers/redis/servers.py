"""Sends each command to the server that has its key: the only one, or a node of a cluster.

redis-py's own cluster client retries, sleeps and rediscovers inside a call. Here a request makes
one attempt, and all mending happens in the background.
"""

import itertools
import re
import ssl
from collections.abc import Sequence
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, NoPermissionError

from servecore.cache.tiers.redis.node import Command, Exchange, Node
from servecore.cache.tiers.redis.settings import Redis, connection_options

UNREACHABLE = ConnectionError("the server is unreachable")


class Servers:
    def __init__(self, settings: Redis) -> None:
        self._options = connection_options(settings)
        self._seed = Node(self._options)
        self._nodes = {self._seed.address: self._seed}
        self._owners: list[Node] = []  # by slot; empty unless this is a cluster
        self._map_is_stale = True
        self._turns = itertools.count()

    def connect(self, name: bytes) -> None:
        """Raise if a server is there and will never accept us, or our use of this key."""
        connection, _ = self._seed.take_connection()
        try:
            connection.send_command("HLEN", name)
            connection.read_response()
        except Exception as error:
            if _is_refusal(error, self._options):
                raise PermissionError(
                    f"cannot use the remote cache at {self._seed.address}: "
                    f"{self._seed.describe(error)}"
                ) from None
            elif not isinstance(error, redis.ResponseError):
                return self._seed.fail(error)
        self._seed.give_back(connection)
        self._read_map(self._seed)

    def owner(self, name: bytes) -> Node:
        return self._owners[key_slot(name)] if self._owners else self._seed

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Return a reply or an exception for each command, after one round trip to each node."""
        if not self._owners:
            return self._checked(self._seed, commands, self._start(self._seed, commands))
        places: dict[Node, list[int]] = {}
        for place, command in enumerate(commands):
            places.setdefault(self.owner(command[1]), []).append(place)
        shares = {node: [commands[place] for place in found] for node, found in places.items()}
        started = {node: self._start(node, share) for node, share in shares.items()}
        replies: list[Any] = [None] * len(commands)
        for node, exchange in started.items():
            found = self._checked(node, shares[node], exchange)
            for place, reply in zip(places[node], found, strict=True):
                replies[place] = reply
        return replies

    def transact(self, commands: Sequence[Command]) -> list[Any] | Exception:
        """Run commands on one key atomically, and at most once."""
        node, asking = self.owner(commands[0][1]), list[Command]()
        for _ in range(2):
            if node.is_failing:
                break
            whole = [*asking, (b"MULTI",), *commands, (b"EXEC",)]
            if (replies := Exchange(node, whole, may_repeat=False).replies()) is None:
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

    def mend(self) -> None:
        """Try the nodes that have failed, and learn where a cluster's slots have gone."""
        in_use = set(self._owners) or {self._seed}
        if failed := [node for node in in_use if node.is_failing]:
            self._map_is_stale = True
        for node in failed:
            node.probe()
        if self._map_is_stale:
            known = list(self._nodes.values())
            known = [node for node in known if not node.is_failing] or known
            self._read_map(known[next(self._turns) % len(known)])

    def are_healthy(self) -> bool:
        return not any(node.is_failing for node in set(self._owners) or {self._seed})

    def disconnect(self) -> None:
        for node in list(self._nodes.values()):
            node.disconnect()

    @staticmethod
    def _start(node: Node, commands: Sequence[Command]) -> Exchange | None:
        return None if node.is_failing else Exchange(node, commands)

    def _checked(
        self, node: Node, commands: Sequence[Command], exchange: Exchange | None
    ) -> list[Any]:
        """Return an exchange's replies, having followed each redirection once."""
        if exchange is None or (replies := exchange.replies()) is None:
            return [UNREACHABLE] * len(commands)
        moved: dict[Node, list[int]] = {}
        for place, reply in enumerate(replies):
            if isinstance(reply, AskError):
                moved.setdefault(self._redirected(node, reply), []).append(place)
            elif isinstance(reply, Exception) and not str(reply).startswith("WRONGTYPE"):
                self._map_is_stale = True
                node.warn("refuses commands", reply)
        for target, places in moved.items():
            asked = [step for place in places for step in ((b"ASKING",), commands[place])]
            if (again := self._start(target, asked)) and (second := again.replies()):
                for place, reply in zip(places, second[1::2], strict=True):
                    replies[place] = reply
        return replies

    def _redirected(self, source: Node, error: AskError) -> Node:
        self._map_is_stale |= isinstance(error, MovedError)
        return self._node_at(source, error.host, error.port)

    def _node_at(self, source: Node, host: str, port: int) -> Node:
        """A node that does not know a peer's host means the one that we reached it at."""
        if host in ("", "?"):
            host = source.address.rpartition(":")[0]
        node = Node(self._options | {"host": host, "port": port})
        return self._nodes.setdefault(node.address, node)

    def _read_map(self, source: Node) -> None:
        if (replies := Exchange(source, [(b"CLUSTER", b"SLOTS")]).replies()) is None:
            return
        self._map_is_stale = False
        if type(replies[0]) is not list or not replies[0]:
            return
        owners = [source] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, (host, port, *_), *_ in replies[0]:
            node = self._node_at(source, (host or b"").decode(), port)
            owners[first : last + 1] = [node] * len(owners[first : last + 1])
        self._owners = owners


def _is_refusal(error: Exception, options: dict[str, Any]) -> bool:
    """Whether trying again could not help."""
    if isinstance(error, redis.AuthenticationError | NoPermissionError):
        return True
    if isinstance(error.__context__, FileNotFoundError):  # a certificate, or a socket yet to come
        return "path" not in options
    if isinstance(error, redis.ResponseError):
        return bool(re.search("DB index|SELECT is not allowed|unknown command", str(error)))
    return isinstance(error.__context__, ssl.SSLCertVerificationError)
