"""JSON is read and written in pieces, with the values that `json.loads` and `json.dumps` have."""

import base64
import contextlib
import gzip
import itertools
import json
import random
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from servecore.errors import InvalidRequest
from servecore.serve.http import control, json_reader, tensors
from servecore.serve.http.json_reader import Large
from servecore.serve.http.messages import parse_head, parse_inputs
from servecore.serve.http.statuses import HttpError

ECHO = "/v2/models/echo/infer"
WORDS = (
    "0 -0 -0.0 1E+2 0.1 1e-400 1e400 5e-324 NaN Infinity -Infinity true false null "
    "18446744073709551615 18446744073709551616 -9223372036854775809 9007199254740993.0"
)
ESCAPES = r"\\ \" \n \/ \u00e9 \ud83d\ude00 \ud83d"
LETTERS = [*"aué€😀[]{},: ", *ESCAPES.split()]
FLOATS = {"FP16": np.float16, "BF16": ml_dtypes.bfloat16, "FP32": np.float32, "FP64": np.float64}


@pytest.fixture
def small_pieces(monkeypatch):
    """Then a short text has every kind of cut."""
    monkeypatch.setattr(json_reader, "PIECE_BYTES", 48)


def random_json(rng, depth=0):
    def spaced(text):
        return " " * rng.choice([0] * 20 + [1, 1, 70]) + text + rng.choice([""] * 9 + ["\n" * 50])

    def string():
        return spaced('"' + "".join(rng.choices(LETTERS, k=rng.choice([0, 1, 1, 3, 40, 90]))) + '"')

    kind = rng.randrange(4 if depth < 4 else 2) if depth else rng.choice([2, 3])
    if kind < 2:
        return string() if kind else spaced(rng.choice([*WORDS.split(), repr(rng.gauss())]))
    values = [random_json(rng, depth + 1) for _ in range(rng.randrange(6))]
    if kind == 2:
        return spaced(f"[{','.join(values) or spaced('')}]")
    return spaced("{" + ",".join(f"{string()}:{value}" for value in values) + "}")


def whole(value):
    if type(value) is not Large:
        return value
    if value.kind is dict:
        return {whole(name): whole(x) for piece in value.pieces() for name, x in piece.items()}
    listed = [whole(item) for piece in value.pieces() for item in piece]
    assert len(listed) == len(value)
    return listed if value.kind is list else "".join(listed)


def outcome(parse, text):
    try:
        return ascii(whole(parse(text)))
    except ValueError:
        return "invalid"


def request(datatype, count, data):
    """The data comes first, before it is known what it is for."""
    text = f'{{"inputs":[{{"data":{data},"name":"x","datatype":"{datatype}","shape":[{count}]}}]}}'
    return text.encode()


def tensor_in(body):
    return parse_inputs(parse_head(body, None), body)["x"]


def test_any_text_is_read_as_json_loads_reads_it(small_pieces):
    rng = random.Random(0)
    for _ in range(300):
        text = random_json(rng).encode(rng.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"]))
        assert outcome(json_reader.parse, text) == ascii(json.loads(text)), text
        for _ in range(3):
            at = rng.choice([match.start() for match in re.finditer(rb'[][{},:"\\]', text)])
            other = rng.choice([b"", b"\xff", b",,", *(bytes([code]) for code in b'[]{},:"\\0')])
            damaged = text[:at] + other + text[at + rng.randrange(2) :]
            assert outcome(json_reader.parse, damaged) == outcome(json.loads, damaged), damaged


def test_an_error_in_a_large_text_says_where_it_is():
    with pytest.raises(InvalidRequest, match="not valid JSON: Expecting value: byte 200001"):
        json_reader.parse(b"[" + b"0," * 100_000 + b"oops]")
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        json_reader.parse(b"[" * 100_000)


@pytest.mark.parametrize("datatype", FLOATS)
@pytest.mark.parametrize("count", [200, 10_000])
def test_numbers_are_rounded_from_the_doubles_that_json_loads_gives(datatype, count):
    rng, dtype = random.Random(count), FLOATS[datatype]
    digits = {"FP16": 4, "FP64": 300}.get(datatype, 38)
    least = -digits - 30
    words = [
        rng.choice(
            [
                f"{rng.uniform(-1, 1):.{rng.randrange(1, 30)}f}e{rng.randint(least, digits)}",
                str(rng.randrange(10 ** rng.randint(1, digits))),
                f"{1 + 2.0 ** -rng.choice([8, 11, 24]):.30f}{rng.randrange(2)}",  # halfway
            ]
        )
        for _ in range(count)
    ]
    for last in ("-0.0", "NaN", "-Infinity", "1e999"):
        data = f"[{','.join(words)},{last}]"
        expected = np.array(json.loads(data), np.float64).astype(dtype)
        assert tensor_in(request(datatype, count + 1, data)).tobytes() == expected.tobytes()


def test_data_of_any_nesting_is_flattened(small_pieces):
    rng = random.Random(0)

    def nested(values):
        if len(values) == 1 and rng.random() < 0.7:
            return values[0]
        cuts = [0, *sorted(rng.choices(range(len(values) + 1), k=2)), len(values)]
        return [nested(values[a:b]) for a, b in itertools.pairwise(cuts) if values]

    for count in range(40):
        numbers = [2**64 - 1 - n for n in range(count)]
        strings = ["é]," * n for n in range(count)]
        body = request("UINT64", count, json.dumps([nested(numbers)]))
        assert tensor_in(body).tolist() == numbers
        body = request("BYTES", count, json.dumps([nested(strings)]))
        assert tensor_in(body).tolist() == [string.encode() for string in strings]


@pytest.mark.parametrize("count", [1, 50_000])
@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ("true", "True, which is no FP32"),
        ("{}", "an object, which is no FP32"),
        (f'"{"a" * 70_000}"', "'aaaa.*which is no FP32"),
        ("1e39", "1e.39 is too large"),
        ("0,0", "elements, but it has"),
    ],
    ids=lambda value: value[:10],
)
def test_the_last_element_is_checked_too(count, last, cause):
    with pytest.raises(InvalidRequest, match=f"input 'x': .*{cause}"):
        tensor_in(request("FP32", count + 1, f"[{'0,' * count}{last}]"))


@pytest.mark.parametrize(
    "array",
    [
        np.random.default_rng(0).integers(0, 2**63, 9000).view(np.float64),
        np.random.default_rng(0).integers(0, 2**32, 9000, np.uint32).view(np.float32)[::-1],
        np.arange(2**16, dtype=np.uint16).view(np.float16),
        np.array([0.1, -0.0, 1e30], ml_dtypes.bfloat16),
        np.uint64([2**64 - 1]),
        np.array([[True], [False]]),
        np.array(["", 'a"\n😀' * 30_000, *"é" * 5000], object),
        np.zeros((0, 2)),
    ],
    ids=lambda array: array.dtype.name,
)
def test_tensors_are_written_with_the_values_of_json_dumps(array):
    expected = json.dumps(array.ravel().tolist())
    for each in [array, *([np.vectorize(str.encode, "O")(array)] if array.dtype == "O" else [])]:
        assert json.dumps(json.loads(b"[%b]" % b"".join(tensors.to_json(each)))) == expected


def test_a_file_is_decoded_as_b64decode_decodes_it():
    piece = b"QUJD" * (json_reader.PIECE_BYTES // 4)
    ends = b"", b"QQ==", b"QQ=", b"=", b"QQ==QUJD", b"!"
    for text in [
        a + end + b for a in (b"", piece[4:], piece) for end in ends for b in (b"", piece)
    ]:
        found = outcome(lambda text: control.decoded_file({"f": text}, "f"), text)
        assert found == outcome(lambda text: base64.b64decode(text, validate=True), text)


SIZE = 1 << 21
ONE = request("FP32", 1, "[1]")[1:]
BODIES = {
    "numbers": lambda: request("FP32", SIZE // 4, f"[{'0.5,' * (SIZE // 4 - 1)}0]"),
    "empty lists": lambda: request("FP32", 1, f"[{'[],' * (SIZE // 3)}0]"),
    "a wide string": lambda: request("BYTES", 1, f'["{"a" * SIZE}😀"]'),
    "junk fields": lambda: b"{" + b"".join(b'"%d":{},' % n for n in range(SIZE // 12)) + ONE,
    "deep junk": lambda: (
        b'{"a":[' + (b"[" * 200 + b"]" * 200 + b",") * (SIZE // 400) + b"0]," + ONE
    ),
    "many inputs": lambda: json.dumps(
        {
            "inputs": [
                {"name": "x" * n, "datatype": "FP32", "shape": [2000], "data": [0.5] * 2000}
                for n in range(SIZE // 10_000)
            ]
        }
    ).encode(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_parsing_takes_little_memory_beside_the_tensors(name, monkeypatch):
    monkeypatch.setattr(json_reader, "PIECE_BYTES", 1 << 14)
    body = BODIES[name]()
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        tensor_in(body)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(body)


def test_text_outside_tensors_is_limited():
    long = "a" * (1 << 22)
    for fields in ({"id": long + "a"}, {"parameters": {"a": long, "b": "b"}}):
        with pytest.raises(HttpError, match="may have 4194304 characters"):
            tensor_in(json.dumps(fields).encode()[:-1] + b"," + ONE)


def test_a_large_compressed_request_is_echoed(server):
    numbers, strings = list(range(50_000)), ["é" * 70_000, "b"]
    inputs = [
        {"name": "n", "datatype": "INT32", "shape": [50_000], "data": numbers},
        {"name": "s", "datatype": "BYTES", "shape": [2], "data": strings},
    ]
    body = json.dumps({"junk": [[]] * 30_000, "inputs": inputs, "id": "i" * 70_000}).encode()
    answer = server.ask(ECHO, gzip.compress(body, 1), {"Content-Encoding": "gzip"}).json()
    assert (answer["outputs"], answer["id"]) == (inputs, "i" * 70_000)


@pytest.mark.parametrize(
    "around",
    [
        '{"id":"ID",REST}',
        '{REST, "id": "ID"}',
        '{"id":"ID",REST,"id":"last"}',
        '{"parameters":{"id":"ID"},REST}',
        '{"parameters":{"id":"ID"},"id":"own",REST}',
        '{"parameters":{"a\\"id":"ID"},REST}',
    ],
)
def test_heads_that_differ_in_an_id_are_each_read_for_themselves(around):
    rest = (
        '"inputs":[{"name":"x","datatype":"INT8","shape":[1],"parameters":{"binary_data_size":1}}]'
    )
    for name in ("1", "two", "", 'a\\"b', "é", "1"):
        text = around.replace("REST", rest).replace("ID", name).encode()
        for body in (text + b"\7", bytearray(text + b"\7")):
            head, sent = parse_head(body, len(text)), json.loads(text)
            assert (head.id, head.parameters) == (sent.get("id"), sent.get("parameters"))
            assert parse_inputs(head, body)["x"].tolist() == [7]


def test_a_repeated_body_has_tensors_of_its_own():
    body = request("FP32", 2, "[1, 2]")
    tensor_in(body)[:] = 0
    assert tensor_in(body).tolist() == [1, 2]


def test_hits_with_the_same_bytes_keep_their_own_types(server):
    for datatype, data in [("INT8", [-1, 1]), ("UINT8", [255, 1]), ("UINT16", [511])] * 2:
        (output,) = server.ask(ECHO, request(datatype, len(data), data)).json()["outputs"]
        assert (output["datatype"], output["data"]) == (datatype, data)
