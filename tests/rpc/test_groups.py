"""Ranks, groups and barriers."""

import signal
import threading
from functools import partial

import pytest
from waiting import DEADLINE, eventually

from servecore import rpc
from servecore.rpc.server.sessions import SessionTable


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_NTASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def join(server, connect):
    def join(rank, world_size, group="job", **options):
        return connect(server.address, group=group, rank=rank, world_size=world_size, **options)

    return join


def member(address, rank, world_size):
    options = {"group": "job", "peer_timeout": DEADLINE}
    with rpc.Client(address, rank=rank, world_size=world_size, **options) as client:
        client.connect()
        yield


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")])
def test_rank_comes_from_the_launcher_unless_it_is_given(server, connect, monkeypatch, names):
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "4")
    assert (connect(server.address).rank, connect(server.address, rank=3).world_size) == (2, 4)
    monkeypatch.setenv(names[0], "two")
    with pytest.raises(ValueError, match=names[0]):
        connect(server.address)


@pytest.mark.parametrize("options", [{"rank": 2, "world_size": 2}, {"rank": 1}, {"group": ""}])
def test_a_bad_rank_or_group_raises(server, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rpc.Client(server.address, **options)


def test_context_counts_machines_servers_and_clients(start_server, connect):
    # These addresses are reserved for documentation, and a server never dials its list.
    others = ["tcp://203.0.113.1:1", "tcp://203.0.113.1:2", "tcp://203.0.113.2:1"]
    listed = [*others, "tcp://localhost:1", "tcp://127.0.0.1:0"]
    server = start_server(listed[-1], servers=listed)
    client = connect([server.address], rank=1, world_size=3)
    assert server.context == rpc.Context(
        rank=4, machine=2, servers_per_machine=(2, 1, 2), clients=1
    )
    assert (server.context.machines, server.context.servers) == (3, 5)
    assert client.context == rpc.Context(rank=1, machine=0, servers_per_machine=(1,), clients=3)


def test_a_process_can_close_and_reopen_an_address():
    address = "tcp://127.0.0.1:0"
    for turn in range(3):
        with rpc.Server(address) as server:
            server.register("turn", lambda turn=turn: turn)
            address = server.address
            with rpc.Client(address, rank=0, world_size=1) as client:
                assert client.call("turn") == turn


def test_each_pair_has_an_id_that_anyone_can_look_up(server, join):
    pairs = [(group, rank) for group in "ab" for rank in range(2)]
    clients = [join(rank, 2, group) for group, rank in pairs]
    ids = [client.lookup() for client in clients]
    assert len(set(ids)) == 4
    assert [clients[0].lookup(*pair) for pair in pairs] == ids
    assert [server.lookup(*pair) for pair in pairs] == ids
    assert clients[0].lookup("c", 0) is None


def test_a_second_live_registration_is_refused(join):
    first = join(0, 2)
    with pytest.raises(rpc.Refused, match="rank 0 of group 'job' is taken"):
        join(0, 2)
    with pytest.raises(rpc.Refused, match="world_size 2, not 3"):
        join(1, 3)
    assert first.lookup() is not None


def test_a_takeover_keeps_the_id_and_fences_out_the_old_client(server, join):
    ran = []
    server.register("act", ran.append)
    old = join(0, 1)
    id = old.lookup()
    new = join(0, 1, takeover=True)
    with pytest.raises(rpc.Refused, match="taken over"):
        old.call("act", "old")
    new.call("act", "new")
    assert (new.lookup(), ran) == (id, ["new"])


def test_a_restarted_client_needs_no_takeover(server, children, join):
    child = children.start(member, server.address, 0, 2)
    child.get()
    id = server.lookup("job", 0)
    child.kill()
    assert join(0, 2).lookup() == id


def test_a_barrier_can_be_reused_at_once(join, threads):
    reached = [0] * 4

    def work(client):
        for turn in range(1, 101):
            reached[client.rank] = turn
            client.barrier()
            assert min(reached) >= turn

    threads.map(work, [join(rank, 4) for rank in range(4)])


def test_a_barrier_counts_members_and_names_the_missing(join, threads):
    client, _idle, _other = join(1, 4), join(2, 4), join(0, 4, "other")
    calls = [threads.start(client.barrier, timeout=0.05) for _ in range(4)]
    for call in calls:
        with pytest.raises(rpc.Timeout, match="ranks 0, 2, 3 did not come"):
            call.result()


def test_a_member_that_timed_out_is_no_longer_counted(join, threads):
    first, second = join(0, 2), join(1, 2)
    with pytest.raises(rpc.Timeout, match="rank 1"):
        first.barrier(timeout=0.05)
    with pytest.raises(rpc.Timeout, match="rank 0"):
        second.barrier(timeout=0.05)
    threads.map(rpc.Client.barrier, [first, second])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_a_member_that_dies_fails_the_barrier_until_it_is_replaced(
    start_server, connect, children, threads, retry_if_lost, signal_number
):
    server = start_server(peer_timeout=0.5)
    join = partial(connect, server.address, group="job", world_size=2)
    child = children.start(member, server.address, 1, 2)
    child.get()
    waiting = threads.start((survivor := join(rank=0)).barrier)
    child.halt(signal_number)
    assert isinstance(waiting.exception(), rpc.PeerLost)
    # After a stall, that first error may be about the survivor's own connection.
    eventually(lambda: [member.rank for member in server.clients()] == [0])
    eventually(lambda: "lost rank 1" in str(threads.start(survivor.barrier).exception()))
    threads.map(retry_if_lost, [survivor.barrier, join(rank=1).barrier])


def test_a_member_that_leaves_shrinks_the_barrier(join, threads):
    stays, leaves = join(0, 2), join(1, 2)
    waiting = threads.start(stays.barrier)
    threads.settle()
    assert not waiting.done()
    leaves.close(timeout=DEADLINE)
    waiting.result()
    stays.barrier()


def test_a_member_that_raises_has_not_left_cleanly(server, join):
    survivor = join(0, 2)
    with pytest.raises(ZeroDivisionError), join(1, 2):
        _ = 1 / 0
    with pytest.raises(rpc.PeerLost, match="lost rank 1"):
        survivor.barrier()


def test_a_watcher_sees_joins_losses_and_leaves_in_order(
    server, children, join, report_loss_at_once
):
    events = []
    server.watch(lambda member, presence: events.append((member.rank, presence.value)))
    child = children.start(member, server.address, 1, 2)
    child.get()
    child.kill()
    eventually(lambda: len(events) == 2)
    join(0, 2).close(timeout=DEADLINE)
    eventually(lambda: len(events) == 4)
    assert events == [(1, "joined"), (1, "lost"), (0, "joined"), (0, "left")]


def test_a_watcher_may_call_its_own_server_directly(server, connect, join):
    local, events = connect(server.address, "auto"), []
    server.watch(lambda member, presence: events.append(local.call("echo", member.rank)))
    assert join(1, 2).call("echo", 5) == 5
    assert events == [1]
    server.close()  # Otherwise the watcher would call `local` after it has closed.


def test_a_watcher_is_not_told_of_a_join_that_the_client_had_already_seen(
    server, join, threads, monkeypatch
):
    set_presence, resume = SessionTable.set_presence, threading.Event()

    def paused(*args):  # The server has answered the greeting, but not yet recorded the join.
        resume.wait(DEADLINE)
        set_presence(*args)

    monkeypatch.setattr(SessionTable, "set_presence", paused)
    join(0, 2)
    ranks = []
    watching = threads.start(server.watch, lambda member, presence: ranks.append(member.rank))
    threads.settle()
    resume.set()
    watching.result()
    join(1, 2).call("echo", 1)
    assert ranks == [1]


def test_a_watcher_is_not_told_of_events_that_were_queued_before_it(server, join):
    resume, ranks = threading.Event(), []
    server.watch(lambda member, presence: resume.wait(DEADLINE))
    join(0, 3)
    join(1, 3)  # This event waits behind the first.
    server.watch(lambda member, presence: ranks.append(member.rank))
    resume.set()
    join(2, 3).call("echo", 1)
    assert ranks == [2]
