"""A client's mistake gets a short 4xx that names the cause, and costs the server little."""

import contextlib
import gzip
import json
import re
import zlib
from pathlib import Path

import pytest

ECHO = "/v2/models/echo/infer"
LIMIT = 1 << 20
JSON_LENGTH = "Inference-Header-Content-Length"


def request(**changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]} | changes
    return {"inputs": [{name: value for name, value in tensor.items() if value is not None}]}


def binary(data, size=None, **changes):
    parameters = {"binary_data_size": len(data) if size is None else size}
    head = json.dumps(request(data=None, parameters=parameters, **changes)).encode()
    return head + data, {JSON_LENGTH: str(len(head))}


def assert_refused(reply, status, cause):
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json")
    assert list(reply.json()) == ["error"]
    assert cause in reply.json()["error"]
    assert len(reply.body) < 4096


def cases(*rows):
    return [pytest.param(*row, id=row[-1]) for row in rows]


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@pytest.fixture(autouse=True)
def costs_little(server):
    peak, logged = peak_bytes(server), len(server.stderr)
    yield
    assert peak_bytes(server) - peak < 32 * LIMIT
    assert server.ask(ECHO, request()).status == 200
    assert "Traceback" not in server.stderr[logged:]


@pytest.mark.parametrize(
    ("body", "cause"),
    cases(
        (b"", "not valid JSON"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"id": "\xff"}', "not valid JSON"),
        (b'{"id": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[" * 50_000, "nested too deeply"),
        (b"[]", "must be a JSON object"),
        ({}, '"inputs" must be a list, but it is missing'),
        ({"inputs": [1]}, "must be an object"),
        ({"inputs": request()["inputs"] * 2}, "two of the inputs are named 'x'"),
        (request() | {"id": 7}, '"id" must be a string'),
        (request() | {"outputs": [{"name": "absent"}]}, "no output 'absent'"),
        (request() | {"parameters": {"k": [1]}}, "parameter 'k'"),
        (request() | {"parameters": {"sequence_id": 4}}, "sequence_id is not supported"),
        (request(parameters={"shared_memory_region": "r"}), "shared_memory_region"),
        (request(name=None), '"name" of one of the inputs'),
        (request(datatype="FP8"), "datatype 'FP8'"),
        (request(data=None), '"data" must be a list'),
        (request(shape=[3]), "needs 3 elements, but it has 2"),
        (request(shape=[10**7, 10**7]), "needs 100000000000000 elements"),
        (request(shape=[2**62, 0], data=[]), "shape is too large"),
        (request(shape=[-1]), "none negative"),
        (request(shape=[2.0]), "integers"),
        (request(shape=[1] * 100), "up to 32"),
        (request(shape=[2, 2], data=[[1, 2, 3], [4, [5]]]), "needs 4 elements, but it has 5"),
        (request(data=[1, "2"]), "'2', which is no FP32"),
        (request(data=[1, None]), "None, which is no FP32"),
        (request(data=[1, 1e300]), "does not fit FP32"),
        (request(data=[1, 10**400]), "does not fit FP32"),
        (request(datatype="INT32", data=[1, 2.5]), "2.5, which is no INT32"),
        (request(datatype="UINT8", data=[1, 256]), "does not fit UINT8"),
        (request(datatype="UINT64", data=[1, -1]), "does not fit UINT64"),
        (request(datatype="BOOL"), "1, which is no BOOL"),
        (request(datatype="BYTES", data=["a", "\ud800"]), "does not fit BYTES"),
    ),
)
def test_malformed_json_requests(server, body, cause):
    assert_refused(server.ask(ECHO, body), 400, cause)


@pytest.mark.parametrize(
    ("sent", "cause"),
    cases(
        (binary(bytes(7)), "needs 8 bytes, but it has 7"),
        (binary(bytes(8), shape=[10**12]), "needs 4000000000000 bytes"),
        (binary(bytes(8), 10**12), "binary_data_size is 1000000000000, but 8 bytes are left"),
        (binary(bytes(8), -8), "binary_data_size of 0 or more"),
        (binary(bytes(9), 8), "1 bytes that belong to no input"),
        (binary(b"\0\2", datatype="BOOL"), "must be 0 or 1"),
        (binary(b"\xff\xff\xff\xffab", datatype="BYTES", shape=[1]), "are not 1 strings"),
        (binary(bytes(12), datatype="BYTES"), "are not 2 strings"),
        ((b"{}", {JSON_LENGTH: str(10**12)}), "is 1000000000000, but the body has 2 bytes"),
        ((binary(bytes(8))[0], {JSON_LENGTH: "5"}), "not valid JSON"),
        ((b"{}", {JSON_LENGTH: "-1"}), "must be a number"),
        ((b"{}", {JSON_LENGTH: "9" * 5000}), "must be a number"),
        ((b"{}", {JSON_LENGTH: "2", JSON_LENGTH.lower(): "1"}), "must be a number"),
        ((b"{}", {JSON_LENGTH: "0"}), "a model that declares one input"),
        ((b"{}", {"Content-Encoding": "gzip"}), "not valid gzip"),
        ((gzip.compress(b"{}")[:-3], {"Content-Encoding": "gzip"}), "ends before"),
        ((zlib.compress(b"{}") + b"!", {"Content-Encoding": "deflate"}), "goes on after"),
    ),
)
def test_lengths_and_encodings_that_lie(server, sent, cause):
    assert_refused(server.ask(ECHO, *sent), 400, cause)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    cases(
        ("double/infer", request(name="typo"), 400, "input 'x' is missing"),
        ("double/infer", request(datatype="FP64"), 400, "TYPE_FP32"),
        ("double/infer", request(shape=[1, 2]), 400, "has shape [1, 2]"),
        ("pair/infer", request(datatype="INT16", shape=[5, 2, 1], data=[0] * 10), 400, "of 5"),
        ("absent/infer", request(), 404, "no model named 'absent'"),
        ("%2E%2E/infer", request(), 404, "no model named '..'"),
        ("a%00b/infer", request(), 404, "no model named"),
        ("n" * 9000 + "/infer", request(), 404, "no model named 'nnn"),
        ("double/versions/9/infer", request(), 404, "no version 9"),
        ("double/versions/new/infer", request(), 400, "whole number"),
        ("double/infer", None, 405, "Method Not Allowed"),
        ("double/trace/setting", None, 404, "Not Found"),
        ("double/", None, 404, "GET '/v2/models/double/'"),
    ),
)
def test_requests_that_fit_no_model_or_route(server, path, body, status, cause):
    assert_refused(server.ask(f"/v2/models/{path}", body), status, cause)


def test_a_raw_body_must_fill_the_inputs_shape(server):
    reply = server.ask("/v2/models/pair/infer", bytes(6), {JSON_LENGTH: "0"})
    assert_refused(reply, 400, "needs 4 bytes, but it has 6")


@pytest.mark.parametrize("field", ["name", "datatype"])
def test_an_error_does_not_repeat_a_huge_request(server, field):
    reply = server.ask("/v2/models/double/infer", request(**{field: "n" * (LIMIT // 2)}))
    assert_refused(reply, 400, "input 'x'")


def test_an_unknown_encoding_is_415(server):
    assert_refused(server.ask(ECHO, b"{}", {"Content-Encoding": "br"}), 415, "'br'")


@pytest.mark.parametrize(
    ("body", "cause"),
    cases(
        ({"parameters": dict.fromkeys(map(str, range(20_000)), 0)}, "16384 parameters"),
        ({"inputs": [{"name": str(n)} for n in range(5000)]}, "4096 inputs"),
        (request(datatype="BYTES", shape=[10**9]), "BYTES elements"),
    ),
)
def test_too_many_objects_are_413(server, body, cause):
    assert_refused(server.ask(ECHO, body), 413, cause)


@pytest.mark.parametrize("path", [ECHO, "/v2/repository/index"])
class TestTheLimit:
    CAUSE = f"larger than the limit of {LIMIT} bytes"

    def test_a_body_may_reach_it_and_no_more(self, server, path):
        full, zipped = json.dumps(request()).encode().ljust(LIMIT), {"Content-Encoding": "gzip"}
        connection = server.connect()
        assert_refused(connection.ask(path, full + b" "), 413, self.CAUSE)
        assert_refused(connection.ask(path, gzip.compress(full + b" "), zipped), 413, self.CAUSE)
        assert connection.ask(path, full).status == 200
        assert connection.ask(path, gzip.compress(full), zipped).status == 200

    def test_a_declared_length_is_refused_before_the_body_comes(self, server, path):
        assert_refused(server.ask(path, b"{}", {"Content-Length": str(10**12)}), 413, self.CAUSE)

    def test_a_chunked_body_is_counted(self, server, path):
        assert_refused(server.ask(path, iter([bytes(LIMIT)] * 64)), 413, self.CAUSE)

    def test_a_bomb_is_not_inflated(self, server, path):
        stream = zlib.compressobj(1)
        bomb = b"".join([*map(stream.compress, [bytes(LIMIT)] * 64), stream.flush()])
        reply = server.ask(path, bomb, {"Content-Encoding": "deflate"})
        assert_refused(reply, 413, f"the decompressed body is {self.CAUSE}")

    def test_a_client_that_hangs_up_half_way_is_no_error(self, server, path):
        connection = server.connect().begin(path, b"{", {"Content-Length": "100"})
        connection.sock.shutdown(1)
        assert connection.sock.recv(1) == b""


@pytest.mark.parametrize("start", [b"GET /", b"GET /v2 HTTP/1.1\r\nHost: here\r\nLong: "])
def test_headers_without_end_are_cut_off(server, start):
    with contextlib.closing(server.connect().sock) as sock:
        sock.sendall(start.ljust((1 << 16) + 1, b"a"))
        head, _, body = sock.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431 ")
    assert "headers are larger" in json.loads(body)["error"]


def test_the_limit_on_headers_is_for_each_request(server):
    connection, headers = server.connect(), {"Cookie": "c" * 40_000}
    assert [connection.ask("/v2", None, headers).status for _ in range(4)] == [200] * 4
