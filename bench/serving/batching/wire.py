"""The bodies of requests and responses, in the cheapest format that each server accepts."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass

from bench.serving.batching.models import Rows

JSON_LENGTH = "Inference-Header-Content-Length"
MODEL = "model"

Message = tuple[dict[str, str], bytes]  # headers and body


@dataclass(frozen=True)
class Endpoint:
    """In a response, the float32 answer follows JSON_LENGTH bytes, if it has that header."""

    path: str
    encode: Callable[[Rows], Message]

    def http_request(self, rows: Rows) -> bytes:
        headers, body = self.encode(rows)
        fields = headers | {"Host": "localhost", "Content-Length": str(len(body))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        return f"POST {self.path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def raw(rows: Rows) -> Message:
    """Returns one row of floats as its bytes, or texts as lines."""
    body = b"\n".join(rows.ravel()) if rows.dtype == object else rows.tobytes()
    return {"Content-Type": "application/octet-stream"}, body


def binary_tensor(rows: Rows) -> Message:
    """Uses Triton's binary extension. One row of floats needs no JSON at all."""
    if rows.dtype != object:
        return {JSON_LENGTH: "0"}, rows.tobytes()
    data = b"".join(struct.pack("<I", len(text)) + text for text in rows.ravel())
    size = {"binary_data_size": len(data)}
    tensor = {"name": "x", "datatype": "BYTES", "shape": rows.shape, "parameters": size}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return {JSON_LENGTH: str(len(head))}, head + data


KSERVE = Endpoint(f"/v2/models/{MODEL}/infer", binary_tensor)
