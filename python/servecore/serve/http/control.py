"""The bodies of the repository's routes: index, load and unload."""

import base64
import io
from typing import Any

from servecore.errors import InvalidRequest
from servecore.serve.errors import brief
from servecore.serve.http import json_fields
from servecore.serve.http.json_reader import PIECE_BYTES


def parse_control(text: bytes | bytearray) -> dict[str, Any]:
    """Return the fields that those routes read. A file's base64 is left as bytes."""
    request = json_fields.parse_object(text, ("ready", "parameters"))
    if json_fields.kind_of(request.get("parameters")) is dict:
        request["parameters"] = json_fields.parameters(request["parameters"], files="file:")
    return request


def decoded_file(parameters: dict[str, Any], name: str) -> bytes:
    if type(text := parameters[name]) is not bytes:
        raise InvalidRequest(f"the parameter {brief(name)} must be a string, not {brief(text)}")
    file, padding = io.BytesIO(), text.find(b"=")
    last = max(len(text) - 1 if padding < 0 else padding - 1, 0) // PIECE_BYTES * PIECE_BYTES
    try:
        for start in range(0, last, PIECE_BYTES):
            file.write(base64.b64decode(text[start : start + PIECE_BYTES], validate=True))
        # Padding is valid only at the end, so what follows it is in the same piece.
        file.write(base64.b64decode(text[last : last + 2 * PIECE_BYTES], validate=True))
        if len(text) > last + 2 * PIECE_BYTES:
            raise ValueError
    except ValueError:
        raise InvalidRequest(f"the parameter {brief(name)} is not base64") from None
    return file.getvalue()
