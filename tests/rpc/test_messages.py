"""One-way messages: their order, flow control, and who owns their tensors."""

import signal
import tracemalloc
import weakref

import numpy as np
import pytest
from proxy import free_address
from waiting import DEADLINE, eventually

from servecore import rpc


def test_messages_arrive_in_order_both_ways(server, connect):
    client = connect(server.address)
    id = client.lookup()
    values = [np.full(300_000 if i % 7 == 0 else i, i) for i in range(50)]
    for value in values:
        client.send(value)
        server.send(value, client=id)
    for end, sender in ((server, id), (client, 0)):
        for value in values:
            message = end.recv(timeout=DEADLINE)
            assert message.sender == sender
            assert np.array_equal(message.value, value)


def test_a_tensor_may_be_dropped_at_once_and_is_then_released(client):
    array = np.arange(2_000_000)
    alive = weakref.ref(array)
    client.send(array)
    del array
    assert np.array_equal(client.call("recv"), np.arange(2_000_000))
    eventually(lambda: alive() is None)


def test_a_tensor_may_change_once_its_future_is_done(client):
    array = np.zeros(2_000_000)
    for value in range(3):
        array[:] = value
        client.send(array).result()
    array[:] = -1
    assert [set(np.unique(client.call("recv"))) for _ in range(3)] == [{0}, {1}, {2}]


def test_a_tensor_is_not_copied_to_be_sent_and_once_on_receipt(server, connect):
    client, array = connect(server.address), np.ones(32 << 20, np.uint8)
    tracemalloc.start()
    try:
        client.send({"x": array}).result()
        assert server.recv().value["x"].all()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert array.nbytes <= peak < 1.1 * array.nbytes


def test_send_does_not_wait_for_a_server(start_server, connect):
    client = connect(address := free_address())
    sent = client.send("early")
    assert not sent.done()
    assert start_server(address).recv().value == "early"
    assert sent.result() is None


def test_a_reader_that_lags_makes_the_sender_busy(start_server, connect):
    server = start_server(queue_size=3)
    client = connect(server.address)
    id = client.lookup()
    for send, reader in ((client.send, server), (lambda x: server.send(x, client=id), client)):
        for i in range(3):
            send(i).result()
        with pytest.raises(rpc.Busy):
            send("refused")
        assert reader.recv().value == 0

        def try_to_send(send=send):
            try:
                return send(3)
            except rpc.Busy:
                return None

        eventually(try_to_send)
        assert [reader.recv().value for _ in range(3)] == [1, 2, 3]


def test_a_client_tells_a_timeout_from_a_lost_server(spawn_server, connect, retry_if_lost):
    process, address = spawn_server()
    with pytest.raises(rpc.Timeout):
        connect(address).recv(timeout=0.05)
    client = connect(address, peer_timeout=0.2)
    retry_if_lost(client.call, "echo", 1)
    process.kill()
    with pytest.raises(rpc.PeerLost, match=address):
        client.recv(timeout=DEADLINE)


def say_hello(address):
    client = rpc.Client(address, group="job", rank=1, world_size=2, peer_timeout=DEADLINE)
    yield client.send("hello").result()


def test_a_server_tells_a_timeout_from_a_lost_client(server, children, report_loss_at_once):
    with pytest.raises(rpc.Timeout):
        server.recv(timeout=0)
    child = children.start(say_hello, server.address)
    child.get()
    child.kill()
    assert server.recv().value == "hello"
    with pytest.raises(rpc.PeerLost, match="rank 1 of group 'job'"):
        server.recv(timeout=DEADLINE)
    with pytest.raises(rpc.Timeout):
        server.recv(timeout=0)


def test_close_delivers_what_was_sent(server, connect):
    client = connect(server.address)
    for i in range(20):
        client.send(np.full(100_000, i))
    client.close(timeout=DEADLINE)
    assert [server.recv(timeout=0).value[-1] for _ in range(20)] == list(range(20))


def test_a_message_to_an_unknown_client_raises(server):
    with pytest.raises(rpc.PeerLost, match="no client with the id 7"):
        server.send(1, client=7)


def read_after_a_pause(address):
    with rpc.Client(address, transport="tcp", peer_timeout=DEADLINE) as client:
        yield client.lookup()
        return client.recv().value


def test_a_message_that_timed_out_never_arrives_torn(server, children):
    reader, array = children.start(read_after_a_pause, server.address), np.ones(64 << 20, np.uint8)
    id = reader.get()
    reader.halt(signal.SIGSTOP)
    assert isinstance(server.send(array, client=id, timeout=0.1).exception(), rpc.Timeout)
    array += 1
    server.send("next", client=id)
    reader.signal(signal.SIGCONT)
    assert reader.go().get() == "next"


def test_handlers_that_wait_for_their_messages_leave_the_server_working(start_server, connect):
    server = start_server(threads=1)

    @server.register("notify", request=True)
    def notify(request):
        server.send("note", client=request.client.id).result()

    client = connect(server.address)
    client.call("notify", timeout=DEADLINE)
    assert client.recv().value == "note"
