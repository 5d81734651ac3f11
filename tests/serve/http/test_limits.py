"""What one client may cost the server: connections, time and bytes in flight."""

import json

import pytest
from waiting import eventually

from servecore.serve.http.bytes_in_flight import BytesInFlight

INFER = "/v2/models/m/infer"


def test_a_connection_that_never_finishes_its_headers_is_closed(models, start, as_json, gate):
    models.scaling("m", 2, config="")
    server = start("--header-timeout-secs=1")
    kept, running = server.connect(), server.connect().begin(INFER, as_json([1], **gate.parameters))
    assert kept.ask("/v2").status == 200
    silent, trickling = server.connect().sock, server.connect().sock
    trickling.sendall(b"GET /v2 HTTP/1.1\r\nHost: here\r\n")
    assert silent.recv(1) == b""
    assert trickling.recv(100).startswith(b"HTTP/1.1 408 ")
    gate.open()
    assert (running.reply().status, kept.ask("/v2").status) == (200, 200)


def test_silent_connections_lock_nobody_out_and_others_are_limited(start):
    server = start("--max-connections=2", "--header-timeout-secs=600")
    silent = [server.connect().sock for _ in range(2)]
    talking = [server.connect() for _ in range(2)]
    assert [connection.ask("/v2").status for connection in talking] == [200, 200]
    assert [sock.recv(1) for sock in silent] == [b"", b""]
    refused = server.connect().sock.makefile("rb")
    with refused:
        assert b"too many connections" in refused.read()
    talking[0].close()
    eventually(lambda: server.connect().ask("/v2").status == 200)


def test_large_bodies_past_the_limit_wait_and_small_ones_do_not(
    models, start, as_json, gate, threads
):
    models.scaling("m", 2, config="instance_group { count: 4 }")
    server = start("--http-max-bytes-in-flight=1MiB")
    body = json.dumps(as_json([1], **gate.parameters)).encode().ljust(2 << 20)
    first = server.connect().begin(INFER, body)
    gate.wait_until_reached()
    later = [threads.start(server.ask, INFER, body) for _ in range(2)]
    for _ in range(20):
        assert server.ask(INFER, as_json([1])).status == 200
    assert gate.arrivals() == 1
    gate.open()
    assert [first.reply().status, *(call.result().status for call in later)] == [200] * 3


def test_half_read_bodies_do_not_all_wait_for_each_other():
    in_flight, resumed = BytesInFlight(10), []
    for request in "abc":
        in_flight.hold(request, 6, lambda request=request: resumed.append(request))
    in_flight.hold("a", 7, pytest.fail)
    assert [in_flight.is_paused(request) for request in "abc"] == [False, True, True]
    in_flight.release("a")
    assert resumed == ["b"]
    in_flight.release("b")
    assert resumed == ["b", "c"]
