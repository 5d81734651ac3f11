"""Absent, dead and restarted peers, cut connections and exits."""

import os
import random
import signal
import threading

import numpy as np
import pytest
from proxy import Proxy, free_address
from waiting import eventually

from servecore import rpc
from servecore.rpc.transport import wire


def test_a_client_may_start_before_its_server(start_server, connect):
    client = connect(address := free_address(), "auto", peer_timeout=0.1)
    early = client.submit("echo", "early")
    start_server(address)
    assert early.result() == "early"


def test_an_absent_server_fails_every_waiter_by_name(connect, threads):
    client = connect(address := free_address(), timeout=0.2)
    waits = [client.connect, client.barrier, client.recv, client.lookup]
    waits += [lambda: client.call("echo"), client.submit("echo").result, client.send(1).result]
    for wait in [threads.start(wait) for wait in waits]:
        with pytest.raises(rpc.PeerLost, match=address):
            wait.result()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_dead_server_fails_every_waiter_early(start_server, connect, threads, fate, transport):
    process, address = start_server()
    client = connect(address, transport, rank=0, world_size=2, timeout=1000, peer_timeout=0.5)
    waits = [threads.start(wait) for wait in (client.barrier, client.recv)]
    waits += [threads.start(client.call, "sleep", 1000), client.submit("sleep", 1000)]
    client.call("echo", 1)
    process.signal(fate)
    for wait in waits:
        with pytest.raises(rpc.PeerLost, match=address):
            wait.result(50)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_after_a_restart_the_outcome_is_unknown_and_nothing_reruns(
    start_server, connect, transport
):
    process, address = start_server()
    client = connect(address, transport)
    running = client.submit("count", "first", seconds=1000)
    eventually(lambda: client.call("runs"))
    process.kill()
    start_server(address)
    with pytest.raises(rpc.PeerLost, match=r"restarted.*outcome .* is unknown"):
        running.result()
    assert client.call("runs") == {}


@pytest.mark.parametrize("seed", range(3))
def test_cuts_in_mid_message_lose_nothing_and_repeat_nothing(start_server, stack, connect, seed):
    rng = random.Random(seed)
    _, address = start_server()
    proxy = stack.enter_context(Proxy(address, lambda is_reply: int(10 ** rng.uniform(2, 7))))
    client = connect(proxy.address)
    sizes = [int(10 ** rng.uniform(0, 6.2)) for _ in range(60)]
    arrays = [np.random.default_rng(size).integers(256, size=size, dtype="u1") for size in sizes]
    for start in range(0, 60, 6):
        batch = range(start, start + 6)
        sent = [client.send(i) for i in batch]
        calls = [client.submit("count", str(i), arrays[i]) for i in batch]
        for i, call, message in zip(batch, calls, sent, strict=True):
            assert np.array_equal(call.result(), arrays[i])
            assert message.result() is None
    assert proxy.cuts >= 3
    assert client.call("runs") == {str(i): 1 for i in range(60)}
    assert [client.call("recv") for _ in range(60)] == list(range(60))


def test_an_answer_given_during_an_outage_arrives_after_it(server, stack, connect):
    started, release, finished = threading.Event(), threading.Event(), threading.Event()
    server.register("wait", lambda: [started.set(), release.wait(), finished.set()][1])
    proxy = stack.enter_context(Proxy(server.address))
    future = connect(proxy.address).submit("wait")
    assert started.wait(30)
    with proxy.outage():
        release.set()
        assert finished.wait(30)
    assert future.result() is True


def test_a_call_that_was_never_sent_stays_unsent(server, stack, connect):
    proxy = stack.enter_context(Proxy(server.address, lambda is_reply: 0))
    client = connect(proxy.address)
    with pytest.raises(rpc.PeerLost, match="it was not sent"):
        client.call("count", "stale", timeout=0.1)
    proxy.allowance = lambda is_reply: 1 << 30
    assert client.call("runs") == {}


def test_closing_a_server_finishes_running_calls_and_fails_slow_ones(server, connect):
    client = connect(server.address)
    quick, slow = client.submit("count", "a", 1, seconds=0.1), client.submit("count", "b", 2, 30)
    eventually(lambda: len(client.call("runs")) == 2)
    server.close(timeout=1)
    assert quick.result() == 1
    with pytest.raises(rpc.PeerLost, match="closed"):
        slow.result(20)


def test_close_returns_with_sends_pending_and_fails_them(start_server, connect, threads):
    process, address = start_server()
    client = connect(address, timeout=1000, peer_timeout=1000)
    process.signal(signal.SIGSTOP)
    pending = [client.send(np.zeros(4_000_000)) for _ in range(8)]
    threads.start(client.close, timeout=0.1).result()
    assert all(isinstance(future.exception(0), rpc.PeerLost) for future in pending)
    with pytest.raises(rpc.PeerLost, match="closed"):
        client.call("echo", 1)


def test_a_callback_may_call_and_close(server, connect):
    client, seen = connect(server.address), []

    def finish(future):
        seen.append(client.call("echo", future.result()))
        client.close()
        seen.append("closed")

    client.submit("count", "x", 1, seconds=0.05).add_done_callback(finish)
    eventually(lambda: seen == [1, "closed"])


def test_the_interpreter_exits_with_everything_left_open(run_python):
    script = """
        import sys, time, numpy as np
        from servecore import rpc

        server = rpc.Server().start()
        server.register("sleep", time.sleep)
        rpc.Server()
        for transport in ("tcp", "auto"):
            rpc.Client(server.address, transport=transport).submit("sleep", 1000)
        rpc.Client(sys.argv[1]).send(np.zeros(1 << 20), timeout=1000)
        print("leaving")
    """
    assert run_python(script, free_address()) == "leaving"


def test_a_forked_child_neither_uses_nor_harms_its_parents_sockets(run_python):
    script = """
        import os, sys
        from servecore import rpc

        with rpc.Server() as server, rpc.Client(server.address, transport="tcp") as client:
            server.register("echo", lambda x: x)
            if not os.fork():
                try:
                    client.call("echo", 0)
                except RuntimeError as error:
                    print(error)
                print(rpc.Client(server.address).call("echo", 1))
                sys.exit()
            print(os.wait()[1], client.call("echo", 2))
    """
    assert run_python(script).splitlines() == [
        "this client was made before a fork. Make a new one in this process.",
        "1",
        "0 2",
    ]


def count_leaks():
    def use():
        with rpc.Server() as server, rpc.Client(server.address, transport="tcp") as client:
            server.register("echo", lambda x: x)
            client.call("echo", np.ones(100_000))
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    first = use()
    return first, [use() for _ in range(5)][-1]


def test_closing_leaves_no_thread_or_descriptor(children):
    first, last = children.start(count_leaks).get()
    assert last == first


def test_an_interrupt_while_an_answer_is_read_does_not_lose_it(server, connect, monkeypatch):
    client, unpack, main = connect(server.address), wire.unpack, threading.current_thread()

    def interrupted(payload):
        if threading.current_thread() is main:
            raise KeyboardInterrupt
        return unpack(payload)

    monkeypatch.setattr(wire, "unpack", interrupted)
    with pytest.raises(KeyboardInterrupt):
        for turn in range(100):  # until this thread is the one that reads
            (future := client.submit("count", "x", turn, seconds=0.01)).result()
    monkeypatch.undo()
    assert future.result(30) == turn
