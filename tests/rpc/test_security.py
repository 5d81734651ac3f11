"""Keys, limits, and input that breaks the protocol."""

import random
import socket
import struct

import numpy as np
import pytest
import zmq
from proxy import HOST, Proxy
from waiting import DEADLINE, eventually

import servecore as sc
from servecore import rpc
from servecore.cli import main
from servecore.rpc.transport import wire

SERVER, ALLOWED, STRANGER = (rpc.Keys.generate() for _ in range(3))
HELLO = {"attempt": 0, "era": "", "received": 0, "group": None, "rank": 0, "world_size": 1}


@pytest.fixture
def dial(stack):
    """Connect a bare ZeroMQ socket. With a token, it also opens a session."""
    context = stack.enter_context(zmq.Context())

    def dial(address, token=None):
        bare = stack.enter_context(context.socket(zmq.DEALER))
        bare.linger, bare.rcvtimeo = 0, DEADLINE * 1000
        bare.connect(address)
        if token:
            bare.send(wire.greeting(token=token, takeover=False, **HELLO))
            assert "id" in next_greeting(bare)
        return bare

    return dial


def next_frame(bare):
    """Return the next frame that is not an acknowledgement. The server sends those regularly."""
    return eventually(lambda: (frame := bare.recv())[0] != wire.ACK and frame)


def next_greeting(bare):
    return wire.read_greeting(next_frame(bare))


def header(kind=wire.CALL, sequence=1, received=0, freed=0, size=0):
    return wire.HEADER.pack(kind, sequence, received, freed, 1, size)


def test_the_default_is_loopback_and_more_needs_keys_or_consent():
    with rpc.Server() as server:
        assert server.address.startswith("tcp://127.0.0.1:")
    for address in ("tcp://*:0", "tcp://0.0.0.0:0", "tcp://[::]:0"):
        with pytest.raises(ValueError, match=r"servecore keygen.*insecure=True"):
            rpc.Server(address)
    with pytest.raises(ValueError, match="allowed="):
        rpc.Server(keys=SERVER)


@pytest.mark.parametrize("address", ["localhost:80", "tcp://host", "udp://h:1", "tcp://h:70000", 5])
def test_a_bad_address_raises(address):
    with pytest.raises(ValueError, match="not an address"):
        rpc.Server(address)


def test_a_port_in_use_is_named(server):
    with pytest.raises(OSError, match=f"cannot listen on {server.address}"):
        rpc.Server(server.address)


def test_keygen_makes_keys_that_work(tmp_path, monkeypatch, capsys, spawn_server, connect):
    monkeypatch.chdir(tmp_path)
    assert main(["keygen", "server"]) == main(["keygen", "client"]) == 0
    public = capsys.readouterr().out.split()[1]
    _, address = spawn_server(keys=tmp_path / "server.key", allowed=[tmp_path / "client.pub"])
    for transport in ("tcp", "auto"):
        client = connect(address, transport, keys="client.key", server_key="server.pub")
        assert client.call("client_key") == public
        assert client.call("zeros", 3_000_000).shape == (3_000_000,)


def test_keys_hide_the_traffic(spawn_server, stack, connect):
    def is_visible(address, **keys):
        proxy = stack.enter_context(Proxy(address))
        assert connect(proxy.address, **keys).call("echo", "in plain sight") == "in plain sight"
        return b"in plain sight" in proxy.carried

    assert is_visible(spawn_server()[1])
    _, address = spawn_server(keys=SERVER, allowed=[ALLOWED.public])
    assert not is_visible(address, keys=ALLOWED, server_key=SERVER.public)


def test_only_allowed_keys_get_in(spawn_server, connect):
    _, address = spawn_server(keys=SERVER, allowed=[ALLOWED.public])
    with pytest.raises(rpc.Refused, match="does not allow this client's key"):
        connect(address, keys=STRANGER, server_key=SERVER.public).call("count", "stranger")
    for keys in ({}, {"keys": ALLOWED, "server_key": STRANGER.public}):
        with pytest.raises(rpc.PeerLost, match="right keys"):
            connect(address, **keys).call("count", "stranger", timeout=0.1)
    assert connect(address, keys=ALLOWED, server_key=SERVER.public).call("runs") == {}


def test_a_refusal_that_comes_before_the_greeting_is_reported(spawn_server, connect, monkeypatch):
    """On a busy machine, the handshake can fail between the client's connect and its first send."""
    _, address = spawn_server(keys=SERVER, allowed=[ALLOWED.public])
    send = zmq.Socket.send

    def send_after_the_refusal(socket, *args, **kwargs):
        if socket.type == zmq.DEALER:
            eventually(lambda: not socket.get(zmq.EVENTS) & zmq.POLLOUT)
        return send(socket, *args, **kwargs)

    monkeypatch.setattr(zmq.Socket, "send", send_after_the_refusal)
    with pytest.raises(rpc.Refused, match="does not allow this client's key"):
        connect(address, keys=STRANGER, server_key=SERVER.public).call("count", "stranger")


def test_a_secret_key_is_never_shown(tmp_path):
    SERVER.save(tmp_path / "server.key")
    with pytest.raises(ValueError, match="public key on each line") as caught:
        rpc.Server(keys=SERVER, allowed=tmp_path / "server.key")
    assert SERVER.secret not in repr(SERVER) + str(caught.value)


def test_another_version_of_the_protocol_is_refused(server, dial):
    bare = dial(server.address)
    bare.send(wire.MAGIC + struct.pack("<H", 2) + b"{}")
    assert next_greeting(bare)["refused"] == "it speaks version 1 of the protocol, not 2"


@pytest.mark.parametrize(
    ("frames", "why"),
    [
        ([[b"short"]], "shorter than a header"),
        ([[header(), b"second part"]], "too many parts"),
        ([[header(sequence=5)]], "message 5 came after"),
        ([[header(received=9)]], "acknowledged a message that was not sent"),
        ([[header(freed=9)]], "credit"),
        ([[header(kind=99)]], "kind 99"),
        ([[header(size=100) + b"truncated"]], "not as long as"),
        ([[header(size=10)], [bytes(12)]], "not as long as"),
        ([[header(size=1 << 60)]], "the limit is"),
        ([[header(kind=wire.ERROR, size=1 << 34)]], "the limit is"),
    ],
)
def test_a_peer_that_breaks_the_protocol_is_dropped_alone(server, connect, dial, frames, why):
    client, bare = connect(server.address), dial(server.address, "token")
    for parts in frames:
        bare.send_multipart(parts)
    assert why in next_greeting(bare)["refused"]
    assert client.call("echo", 1) == 1


def test_garbage_harms_nobody(server, connect, dial):
    rng = random.Random(0)
    address = server.address
    client, stranger = connect(address), dial(address)
    for size in (0, 1, 64, 100_000):
        with socket.create_connection((HOST, int(address.rpartition(":")[2]))) as raw:
            raw.send(rng.randbytes(size))
        stranger.send(rng.randbytes(size))
    for fields in ({}, {"token": 1}, {**HELLO, "token": "t", "takeover": False, "rank": -1}):
        stranger.send(wire.greeting(**fields))
        assert "malformed" in next_greeting(stranger)["refused"]
    stranger.send(bytes(2 * wire.MAX_FRAME_BYTES))

    bare, whole = dial(address, "token"), wire.pack(("echo", ({"x": np.ones(5)},), {}), "call")
    for sequence in range(1, 301):
        payload = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])])
        for _ in range(3 * bool(payload)):
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        bare.send(header(sequence=sequence, size=len(payload)) + payload)
        assert next_frame(bare)[0] in (wire.RESULT, wire.ERROR)
    assert client.call("echo", 1) == 1


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_message_over_the_limit_is_refused_at_the_sender(start_server, connect, transport):
    server = start_server(max_message=10_000)
    client = connect(server.address, transport)
    for attempt in (
        client.send(np.zeros(10_000)),
        client.submit("count", "large", np.zeros(10_000)),
        client.submit("zeros", 10_001),
    ):
        with pytest.raises(sc.InvalidRequest, match="max_message is 10,000"):
            attempt.result()
    assert len(client.call("zeros", 5000)) == 5000


def test_clients_past_the_limit_are_refused(start_server, connect):
    server = start_server(max_clients=1)
    first = connect(server.address)
    with pytest.raises(rpc.Refused, match="max_clients of 1"):
        connect(server.address)
    first.close(timeout=DEADLINE)
    assert connect(server.address).lookup() is not None
