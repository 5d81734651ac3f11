"""Ranks, world sizes and machines: how a client or server fits into its job."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from servecore.rpc import addresses

MAX_WORLD_SIZE = 1 << 20
_MAX_NAMED_RANKS = 64
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """Describes the job from the point of view of one client or server.

    Only machines that run a server are counted. They are numbered in the order in which they first
    appear in the list of servers.
    """

    rank: int
    machine: int | None  # None on a machine that runs no server
    servers_per_machine: tuple[int, ...]
    clients: int  # on a client, the size of its group; on a server, the clients now present

    @property
    def machines(self) -> int:
        return len(self.servers_per_machine)

    @property
    def servers(self) -> int:
        return sum(self.servers_per_machine)


def describe(rank: int, servers: Sequence[str], clients: int) -> Context:
    """Build a Context. All addresses of this host count as one machine."""
    hosts = [addresses.split(address)[0].lower() for address in servers]
    here = {host for host in set(hosts) if addresses.is_this_host(host)}
    counts = Counter("" if host in here else host for host in hosts)
    return Context(
        rank=rank,
        machine=list(counts).index("") if here else None,
        servers_per_machine=tuple(counts.values()),
        clients=clients,
    )


def find_rank(rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    """Fill in a missing rank or world size from torchrun's variables, or else from Slurm's."""
    for rank_name, size_name in _LAUNCHERS:
        if rank_name in os.environ and size_name in os.environ:
            rank = _read(rank_name) if rank is None else rank
            world_size = _read(size_name) if world_size is None else world_size
            break
    return rank, world_size


def check_rank(rank: object, world_size: object) -> None:
    if type(world_size) is not int or not 0 < world_size <= MAX_WORLD_SIZE:
        raise ValueError(f"world_size must be an int from 1 to {MAX_WORLD_SIZE}: {world_size!r}")
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ValueError(f"rank must be an int from 0 to {world_size - 1}, not {rank!r}")


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks for an error message, as "rank 3" or "ranks 0, 2". A long list is cut short."""
    first = list(itertools.islice(ranks, _MAX_NAMED_RANKS + 1))
    listed = ", ".join(map(str, first[:_MAX_NAMED_RANKS]))
    if len(first) > _MAX_NAMED_RANKS:
        listed += " and more"
    return f"rank {listed}" if len(first) == 1 else f"ranks {listed}"


def _read(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"${name} must be an integer, not {os.environ[name]!r}") from None


def resolve_client_rank(
    group: str | None, rank: int | None, world_size: int | None
) -> tuple[str | None, int, int]:
    """Return a client's group, rank and world size.

    With no group and no rank, the group is None, which puts the client in a group of its own.
    """
    if group is not None and (type(group) is not str or not 0 < len(group) <= 256):
        raise ValueError(f"group must be a str of 1 to 256 characters, not {group!r:.300}")
    rank, world_size = find_rank(rank, world_size)
    if rank is None and world_size is None:
        return group, 0, 1
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError("give both rank and world_size, or start under torchrun or Slurm")
    check_rank(rank or 0, world_size)
    return group or "default", rank or 0, world_size


def resolve_server_rank(
    address: str, servers: Sequence[str] | None, rank: int | None
) -> tuple[list[str], int]:
    """Return every server's address, and this server's rank among them."""
    listed = [address] if servers is None else list(servers)
    for each in listed:
        addresses.split(each)
    if rank is None:
        rank = listed.index(address) if listed.count(address) == 1 else find_rank(None, 1)[0]
    if rank is None:
        raise ValueError(f"{address} must appear exactly once in servers=, or else pass rank=")
    if servers is None and rank != 0:
        raise ValueError(f"a server with rank {rank!r} needs servers=, the addresses of them all")
    check_rank(rank, len(listed))
    return listed, rank
