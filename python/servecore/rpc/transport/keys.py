"""CURVE key pairs, key files, and the check that a client's key is allowed."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self, TypeAlias

from servecore.extras import require
from servecore.rpc.transport.sockets import Socket, zmq

StrPath: TypeAlias = str | os.PathLike[str]

_z85 = require("zmq.utils.z85", extra="rpc")
_FORMAT = 1
_Z85 = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


@dataclasses.dataclass(frozen=True, slots=True)
class Keys:
    """A CURVE key pair, as Z85 text. Hand out `public`, and keep `secret` private."""

    public: str
    secret: str = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not (_is_key(self.public) and _is_key(self.secret)):
            raise ValueError("a key is 40 characters of Z85")
        if zmq.curve_public(self.secret.encode()).decode() != self.public:
            raise ValueError("the public key does not belong to the secret key")

    @classmethod
    def generate(cls) -> Self:
        public, secret = zmq.curve_keypair()
        return cls(public.decode(), secret.decode())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file that `save` or `servecore keygen` wrote."""
        try:
            fields = json.loads(Path(path).read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError(f"its format is {fields['format']!r}. Upgrade servecore.")
            return cls(fields["public"], fields["secret"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a .key file from servecore keygen: {error}") from None

    def save(self, path: StrPath) -> None:
        """Write a new file that only its owner can read."""
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}), file=file)


PublicKeys: TypeAlias = StrPath | Iterable[StrPath]


def _is_key(text: object) -> bool:
    return isinstance(text, str) and bool(_Z85.fullmatch(text))


def as_keys(keys: Keys | StrPath) -> Keys:
    return keys if isinstance(keys, Keys) else Keys.load(keys)


def public_keys(given: PublicKeys) -> list[str]:
    """Return the public keys in `given`. Each item is a key, or a file with a key on each line."""
    found = []
    for item in [given] if isinstance(given, str | os.PathLike) else given:
        if isinstance(item, str) and _is_key(item) and not os.path.exists(item):
            found.append(item)
            continue
        if not os.path.isfile(item):
            raise ValueError(f"{os.fspath(item)!r} is neither a public key nor a file")
        lines = Path(item).read_text(encoding="utf-8-sig", errors="replace").split()
        if not lines or not all(map(_is_key, lines)):
            raise ValueError(f"{item} must hold a public key on each line, as a .pub file does")
        found += lines
    return found


def answer_zap_request(socket: Socket, allowed: frozenset[str]) -> None:
    """Answer one request of ZAP, ZeroMQ's authentication protocol.

    The client's public key becomes the "User-Id" property of the frames that it sends.
    """
    version, request, _, _, _, mechanism, *credentials = socket.recv_multipart()
    key = _z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
    status = b"200" if key.decode() in allowed else b"400"
    socket.send_multipart([version, request, status, b"", key, b""])
