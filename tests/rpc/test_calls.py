"""Calls behave alike over TCP, over IPC and within a process."""

import asyncio
import collections
import dataclasses
import threading
import weakref
from concurrent.futures import Future

import numpy as np
import pytest
from waiting import eventually

import servecore as sc
from servecore import rpc

rng = np.random.default_rng(0)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class OnlyHere:
    value: int


def test_trees_arrive_unchanged(client, assert_same):
    big = rng.random((700, 900), np.float32)
    for tree in [
        None,
        {"a": [1, 2.5, "é", b"\0", True], "b": (np.float16(2), np.arange(6).reshape(2, 3))},
        {"empty": np.empty((0, 3)), "scalar": np.array(1.5), "words": np.array(["a", "bc"])},
        [big, big.T, big[::2, ::3], np.empty(0), big.astype(">f8"), "tail" * 100_000],
        *(np.ones(size, np.uint8) for size in (2**17 - 200, 2**17, 2**20, 2**20 + 1)),
    ]:
        assert_same(client.call("echo", tree), tree)


def test_pytorch_tensors_arrive_as_pytorch_tensors(server, connect, assert_same):
    import torch

    tree = {"w": torch.randn(300, 300), "h": torch.ones(3, dtype=torch.bfloat16)}
    tree["t"] = tree["w"].T
    assert_same(connect(server.address).call("echo", tree), tree)


def test_results_are_the_callers_own(client):
    for size in (10, 1_000_000):
        sent = np.zeros(size)
        back = client.call("echo", sent)
        back += 1
        assert back.flags.aligned
        assert not sent.any()


@pytest.mark.parametrize("transport", ["tcp", "auto"])
@pytest.mark.parametrize("size", [10, 1_000_000])
def test_a_handler_owns_its_arguments(server, connect, transport, size):
    kept = []
    server.register("keep", lambda x: kept.append(np.add(x, 1, out=x)))
    sent = np.zeros(size)
    connect(server.address, transport).call("keep", sent)
    assert not sent.any()
    sent += 5
    assert (kept[0] == 1).all()


def test_an_exception_arrives_by_name_and_the_server_carries_on(client):
    with pytest.raises(rpc.RemoteError) as caught:
        client.call("fail", "no such row")
    assert (caught.value.type_name, caught.value.message) == ("KeyError", "'no such row'")
    assert isinstance(caught.value, sc.Error)
    assert client.call("echo", value=1) == 1


def test_an_unknown_handler_is_named(server, connect):
    with pytest.raises(rpc.RemoteError, match="no handler is registered as 'absent'"):
        connect(server.address).call("absent")


def test_what_cannot_be_sent_raises_at_once_and_is_named(server, connect):
    client = connect(server.address)
    with pytest.raises(TypeError, match=r"cannot send args\[0\]\[.k.\].*object"):
        client.submit("echo", {"k": object()})
    server.register("bad", lambda: {1, 2})
    with pytest.raises(rpc.RemoteError, match=r"cannot send result.*set"):
        client.call("bad")


def test_a_class_that_the_server_lacks_is_an_error(start_server, connect):
    with pytest.raises(rpc.RemoteError, match="OnlyHere"):
        connect(start_server()[1]).call("echo", OnlyHere(1))


def test_a_class_that_both_ends_know_arrives(server, connect, assert_same):
    assert_same(connect(server.address).call("echo", Pair(1, OnlyHere(2))), Pair(1, OnlyHere(2)))


def test_each_future_completes_once_with_its_own_result(client):
    done = []
    futures = [client.submit("echo", i) for i in range(500)]
    for future in futures:
        future.add_done_callback(done.append)
    assert not futures[-1].cancel()
    assert [future.result() for future in futures] == list(range(500))
    eventually(lambda: len(done) >= 500)
    assert len(done) == len(set(done)) == 500


def test_acall_leaves_the_loop_free(client):
    async def main():
        slow = asyncio.create_task(client.acall("sleep", 30))
        answers = await asyncio.gather(*(client.acall("echo", i) for i in range(20)))
        assert not slow.done()
        slow.cancel()
        return answers

    assert asyncio.run(main()) == list(range(20))
    client.close(timeout=0)


def test_threads_share_a_client(client, threads):
    def work(worker):
        return all(client.call("echo", (worker, i)) == (worker, i) for i in range(200))

    assert all(threads.map(work, range(8)))


def test_a_slow_handler_delays_neither_calls_nor_heartbeats(start_server, connect):
    client = connect(start_server(peer_timeout=1)[1], peer_timeout=1)
    slow = [client.submit("count", "slow", "done", seconds=2) for _ in range(20)]
    assert client.call("echo", 1) == 1
    assert not any(future.done() for future in slow)
    assert [future.result() for future in slow] == ["done"] * 20


def test_a_timeout_names_the_call_and_a_late_answer_is_dropped(client):
    with pytest.raises(rpc.Timeout, match="the call to 'count'") as caught:
        client.call("count", "late", "late", seconds=0.3, timeout=0.05)
    assert isinstance(caught.value, TimeoutError)
    assert isinstance(client.submit("sleep", 0.3, timeout=0.05).exception(), rpc.Timeout)
    assert client.call("count", "next", "next", seconds=0.4) == "next"


def test_a_handler_reaches_the_state_and_knows_its_caller(stack, connect):
    server = stack.enter_context(rpc.Server(state={"total": 0}))

    @server.register("add", request=True)
    def add(request, amount):
        request.state["total"] += amount
        return request.client.group, request.client.rank

    client = connect(server.address, group="job", rank=1, world_size=2)
    assert client.call("add", 5) == ("job", 1)
    assert server.state == {"total": 5}


def test_a_handler_may_answer_later_or_be_a_coroutine(server, connect):
    async def double(x):
        await asyncio.sleep(0)
        return 2 * x

    promised = Future()
    server.register("later", lambda: promised)
    server.register("double", double)
    client = connect(server.address)
    later = client.submit("later")
    assert client.call("double", 4) == 8
    assert not later.done()
    promised.set_result("now")
    assert later.result() == "now"


def test_a_handler_may_call_its_own_server(server, connect):
    client = connect(server.address)
    server.register("down", lambda n: n and 1 + client.call("down", n - 1))
    assert client.call("down", 10) == 10


def test_a_client_in_the_servers_process_runs_the_handler_itself(server, connect):
    server.register("thread", threading.get_ident)
    assert connect(server.address, "auto").call("thread") == threading.get_ident()
    assert connect(server.address, "tcp").call("thread") != threading.get_ident()


def test_a_client_on_the_servers_host_leaves_tcp(start_server, connect):
    def has_tcp_connection(address):
        port = f":{int(address.rpartition(':')[2]):04X}"
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        return any(row[2].endswith(port) and row[3] == "01" for row in rows)

    _, address = start_server()
    assert connect(address, "auto").call("echo", 1) == 1
    eventually(lambda: not has_tcp_connection(address))
    assert connect(address, "tcp").call("echo", 1) == 1
    assert has_tcp_connection(address)


def test_arguments_are_let_go_once_answered(client):
    array = np.ones(1_000_000)
    alive = weakref.ref(array)
    future = client.submit("sample", array, 500_000)
    del array
    assert future.result()[1].tolist() == [1, 1]
    eventually(lambda: alive() is None)


def test_a_full_queue_is_busy_until_it_drains(stack, connect):
    gate = threading.Event()
    server = stack.enter_context(rpc.Server(queue_size=4))
    server.register("wait", gate.wait)
    client = connect(server.address)
    waiting = [client.submit("wait") for _ in range(4)]
    with pytest.raises(rpc.Busy, match="queue of 4"):
        client.submit("wait")
    gate.set()
    assert all(future.result() for future in waiting)
    assert client.call("wait")


def test_a_payload_over_2_gib(start_server, connect):
    array = np.zeros(2**31 + 2**20, np.uint8)
    step = 2**20 - 1
    array[::step] = marks = np.arange(len(array[::step])) % 251 + 1
    shape, sample = connect(start_server()[1], timeout=120).call("sample", array, step)
    assert shape == array.shape
    assert (sample == marks).all()


def test_each_server_answers_for_itself(stack, connect):
    servers = [stack.enter_context(rpc.Server()) for _ in range(3)]
    for server in servers:
        server.register("address", lambda server=server: server.address)
    client = connect([server.address for server in servers])
    assert [client.call("address", server=i) for i in range(3)] == list(client.servers)
    with pytest.raises(IndexError, match="from 0 to 2"):
        client.call("address", server=3)


def burst(rank, address):
    with rpc.Client(address, group="burst", rank=rank, world_size=64, transport="tcp") as client:
        client.barrier()
        arrays = [np.full(10 ** (i % 6), rank * 100 + i, np.int32) for i in range(12)]
        futures = [client.submit("count", f"{rank} {i}", x) for i, x in enumerate(arrays)]
        assert all(np.array_equal(f.result(), x) for f, x in zip(futures, arrays, strict=True))
        client.barrier()
        return client.lookup()


def test_a_burst_from_64_processes(start_server, children, connect):
    _, address = start_server(peer_timeout=30)
    assert len(set(children.map(burst, range(64), address))) == 64
    assert list(connect(address).call("runs").values()) == [1] * 64 * 12
