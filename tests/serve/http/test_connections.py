"""Hits and misses on one connection, however its bytes are divided among reads."""

import http.client
import json

import numpy as np
import pytest
from waiting import eventually

LOOKUPS, HITS = ("nv_cache_num_lookups",), ("nv_cache_num_hits",)


class Wire:
    """A connection that sends each write as it is, where a client would send the headers first."""

    def __init__(self, server, stack):
        sock = server.connect().sock
        self.send, self.file = sock.sendall, stack.enter_context(sock.makefile("rb"))

    def reply(self):
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return status, headers, self.file.read(int(headers.get("content-length", 0)))

    def answer(self):
        status, _, body = self.reply()
        assert status == 200, body
        found = json.loads(body)
        return found["outputs"][0]["data"], found["parameters"]["cached"]


@pytest.fixture
def wire(server, stack):
    return Wire(server, stack)


def post(body, *headers, model="double", http="1.1"):
    text = json.dumps(body)
    lines = f"POST /v2/models/{model}/infer HTTP/{http}", "Host: here", *headers
    return "\r\n".join([*lines, f"Content-Length: {len(text)}", "", text]).encode()


def test_pipelined_hits_wait_their_turn_and_each_lookup_counts_once(server, wire, as_json, gate, x):
    known, slow = post(as_json(x)), post(as_json(x + 1, **gate.parameters))
    before = server.metrics()
    wire.send(known)
    assert wire.answer() == (list(2 * x), False)
    wire.send(known * 2 + slow + known + post({}) + known)
    gate.wait_until_reached()
    gate.open()
    hit = list(2 * x), True
    assert [wire.answer() for _ in range(4)] == [hit, hit, (list(2 * x + 2), False), hit]
    assert (wire.reply()[0], wire.answer()) == (400, hit)
    after = server.metrics()
    assert [after[name] - before[name] for name in (LOOKUPS, HITS)] == [6, 4]


def test_a_hit_is_the_same_wherever_its_request_is_cut(wire, as_json, x):
    request = post(as_json(x))
    wire.send(request)
    wire.reply()
    for cut in range(len(request)):
        wire.send(request + request[:cut])
        status, headers, body = wire.reply()  # so the server has read the first part alone
        wire.send(request[cut:])
        again = wire.reply()
        assert (again[0], again[1].items(), again[2]) == (status, headers.items(), body)
    assert json.loads(body)["outputs"][0]["data"] == list(2 * x)


@pytest.mark.parametrize("count", [1, 3])
def test_a_body_may_come_in_chunks(wire, as_json, x, count):
    head, text = post(as_json(x)).split(b"\r\n\r\n")
    size = len(text) // count + 1
    parts = [text[start : start + size] for start in range(0, len(text), size)]
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (*parts, b""))
    for cached in (False, True):
        wire.send(head.split(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n" + chunks)
        assert wire.answer() == (list(2 * x), cached)


def test_a_client_that_expects_to_be_told_to_continue_is(wire, as_json, x):
    head, end, text = post(as_json(x), "Expect: 100-continue").partition(b"\r\n\r\n")
    wire.send(head + end)
    assert wire.reply()[0] == 100
    wire.send(text)
    assert wire.answer() == (list(2 * x), False)


def test_a_malformed_json_length_is_refused_before_the_body_is_sent(wire, as_json, x):
    request = post(as_json(x), "Inference-Header-Content-Length: ten", "Expect: 100-continue")
    wire.send(request.partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
    status, _, body = wire.reply()
    assert status == 400
    assert b"must be a number" in body


@pytest.mark.parametrize(("headers", "http"), [(["Connection: close"], "1.1"), ([], "1.0")])
def test_a_hit_closes_a_connection_that_is_not_to_be_kept(wire, as_json, x, headers, http):
    wire.send(post(as_json(x)))
    wire.reply()
    wire.send(post(as_json(x), *headers, http=http))
    assert wire.answer() == (list(2 * x), True)
    assert wire.file.read() == b""


def test_hits_for_a_client_that_does_not_read_are_not_piled_up(models, start, stack, as_json):
    size, count = 1 << 20, 200
    source = models.source(1).rpartition("return ")[0] + f'return {{"y": np.ones({size}, "u1")}}'
    models.write("m", source, "response_cache { enable: true }")
    server = start("--cache-config=local,size=8MiB")
    wire, request = Wire(server, stack), post(as_json([1], binary_data_output=True), model="m")
    wire.send(request)
    wire.reply()
    wire.send(request * count)
    assert eventually(lambda: server.metrics()[HITS]) < count / 2
    for _ in range(count):
        assert np.frombuffer(wire.reply()[2][-size:], "u1").all()


def test_an_offer_of_http_2_is_declined_and_the_body_is_read(wire, as_json, x):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"
    wire.send(post(as_json(x), *offer) * 2)
    assert [wire.answer(), wire.answer()] == [(list(2 * x), False), (list(2 * x), True)]


@pytest.mark.parametrize(
    "bad",
    [b"nonsense\r\n\r\n", post({}, "Transfer-Encoding: chunked"), b"CONNECT h:1 HTTP/1.1\r\n\r\n"],
)
def test_what_is_not_a_request_ends_the_connection_after_earlier_replies(wire, as_json, x, bad):
    wire.send(post(as_json(x)) + bad)
    assert wire.answer() == (list(2 * x), False)
    assert wire.reply()[0] in (400, 405)
    assert wire.file.read() == b""


def test_head_gets_no_body(wire):
    wire.send(b"HEAD /v2 HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert wire.file.read().endswith(b"\r\n\r\n")


def test_a_pipelined_request_is_told_to_continue_in_its_turn(wire, as_json, x):
    head, end, text = post(as_json(-x), "Expect: 100-continue").partition(b"\r\n\r\n")
    wire.send(post(as_json(x)) + head + end)
    assert (wire.answer()[0], wire.reply()[0]) == (list(2 * x), 100)
    wire.send(text)
    assert wire.answer()[0] == list(-2 * x)


def test_requests_that_differ_only_in_their_bodies_or_in_one_header(wire, as_json):
    for number in 111, 222, 111, 333:
        wire.send(post(as_json([number]), "Cache-Control: no-store"))
        assert wire.answer()[0] == [2 * number]
    wire.send(post(as_json([333]), "Cache-Control: no-cache"))
    assert wire.answer() == ([666], False)
    for _ in range(2):  # what follows a body is no part of it
        wire.send(post(as_json([333])) + b"\r\n")
        assert wire.answer() == ([666], True)
