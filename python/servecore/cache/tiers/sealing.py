"""What a fleet's secret yields: the names of its keys, and values that only it can have written.

    value = version(4) ttl_ns(8) cost_ns(4) era(16) mac(32) encoding

The MAC is HMAC-SHA256 over the key's name and all the rest of the value. As in UMAC, the encoding
is first condensed by NH under a key of its own, which is ten times as fast as SHA-256. The era
says which invalidations the writer had seen.
"""

import hashlib
import hmac
import struct
from typing import NamedTuple

from servecore import _core

MIN_SECRET_BYTES = 16

_VERSION = b"sc\0\2"  # raise it with any change to this layout, the codec's or that of keys
_FIELDS = struct.Struct("<4sQf16s")
_HEADER_BYTES = _FIELDS.size + 32


class Value(NamedTuple):
    encoding: bytes | memoryview
    ttl_ns: int  # zero: no limit
    cost_ns: int
    era: bytes


def check_secret(secret: object) -> bytes:
    if not isinstance(secret, bytes | str):
        raise TypeError(f"secret must be bytes or a str, not {type(secret).__name__}")
    raw = secret.encode() if isinstance(secret, str) else secret
    if len(raw) < MIN_SECRET_BYTES:
        raise ValueError(f"secret must have {MIN_SECRET_BYTES} bytes or more, and has {len(raw)}")
    return raw


def derive(secret: bytes, purpose: str, size: int = 32) -> bytes:
    seed = hmac.digest(secret, f"servecore {purpose}".encode(errors="surrogatepass"), "sha256")
    return hashlib.shake_256(seed).digest(size)


def hash_secret(secret: bytes) -> bytes:
    return derive(secret, "request hash", _core.SECRET_BYTES)


class Sealer:
    def __init__(self, secret: bytes, prefix: str) -> None:
        self._prefix = f"{prefix}:{derive(secret, 'fleet', 6).hex()}:".encode()
        self._namer = hashlib.blake2b(key=derive(secret, "key names"), digest_size=20)
        self._mac = hmac.new(derive(secret, "value MAC"), digestmod="sha256")
        self._nh_key = derive(secret, "value NH", _core.NH_KEY_BYTES)
        self.epochs_name = self._prefix + b"epochs"

    def name(self, portable_key: bytes) -> bytes:
        namer = self._namer.copy()
        namer.update(_VERSION + portable_key)
        return self._prefix + namer.hexdigest().encode()

    def seal(self, name: bytes, value: Value) -> bytes:
        fields = _FIELDS.pack(_VERSION, value.ttl_ns, value.cost_ns, value.era)
        return b"".join((fields, self._sign(name, fields, value.encoding), value.encoding))

    def open(self, name: bytes, sealed: object) -> Value | None:
        """Return None for anything but a value that was sealed under this name."""
        if type(sealed) is not bytes or not sealed.startswith(_VERSION):
            return None
        fields, encoding = sealed[: _FIELDS.size], memoryview(sealed)[_HEADER_BYTES:]
        mac = sealed[_FIELDS.size : _HEADER_BYTES]
        if not hmac.compare_digest(mac, self._sign(name, fields, encoding)):
            return None
        _, ttl_ns, cost_ns, era = _FIELDS.unpack(fields)
        return Value(encoding, ttl_ns, int(cost_ns), era)

    def _sign(self, name: bytes, fields: bytes, encoding: bytes | memoryview) -> bytes:
        mac = self._mac.copy()
        mac.update(name + fields + _core.condense(encoding, self._nh_key))
        return mac.digest()
