"""Derives entry names from the user's secret, and seals values so that tampering is detected.

    sealed value = version(4) ttl_ns(8) cost_ns(4) tokens_digest(16) mac(32) encoding

The MAC is HMAC-SHA256 over the entry's name and every other part of the value. As in UMAC, the
encoding is first compressed by the keyed hash NH, which is ten times as fast as SHA-256. NH has a
key of its own. `tokens_digest` identifies the invalidations that the writer had seen.
"""

import hashlib
import hmac
import struct
from typing import NamedTuple

from servecore import _core

MIN_SECRET_BYTES = 16

_VERSION = b"sc\0\2"  # raise it whenever this layout, the codec or the key format changes
_FIELDS = struct.Struct("<4sQf16s")
_HEADER_BYTES = _FIELDS.size + 32


class TierValue(NamedTuple):
    """An encoded response and its metadata, as a tier stores it."""

    encoding: bytes | memoryview
    ttl_ns: int  # zero if it never expires
    cost_ns: int
    tokens_digest: bytes


def check_secret(secret: object) -> bytes:
    if not isinstance(secret, bytes | str):
        raise TypeError(f"secret must be bytes or a str, not {type(secret).__name__}")
    raw = secret.encode() if isinstance(secret, str) else secret
    if len(raw) < MIN_SECRET_BYTES:
        raise ValueError(f"secret must have {MIN_SECRET_BYTES} bytes or more, and has {len(raw)}")
    return raw


def derive(secret: bytes, purpose: str, size: int = 32) -> bytes:
    """Derive a key from the secret. Keys for different purposes are independent."""
    seed = hmac.digest(secret, f"servecore {purpose}".encode(errors="surrogatepass"), "sha256")
    return hashlib.shake_256(seed).digest(size)


def hash_secret(secret: bytes) -> bytes:
    """Return the secret for hashing requests, which is the same on every host of a fleet."""
    return derive(secret, "request hash", _core.SECRET_BYTES)


class Sealer:
    def __init__(self, secret: bytes, prefix: str) -> None:
        self._prefix = f"{prefix}:{derive(secret, 'fleet', 6).hex()}:".encode()
        self._namer = hashlib.blake2b(key=derive(secret, "key names"), digest_size=20)
        self._mac = hmac.new(derive(secret, "value MAC"), digestmod="sha256")
        self._nh_key = derive(secret, "value NH", _core.NH_KEY_BYTES)
        self.invalidations_name = self._prefix + b"epochs"

    def name(self, portable_key: bytes) -> bytes:
        """Return the name of a key's entry in a tier. It reveals nothing about the key."""
        namer = self._namer.copy()
        namer.update(_VERSION + portable_key)
        return self._prefix + namer.hexdigest().encode()

    def seal(self, name: bytes, value: TierValue) -> bytes:
        fields = _FIELDS.pack(_VERSION, value.ttl_ns, value.cost_ns, value.tokens_digest)
        return b"".join((fields, self._sign(name, fields, value.encoding), value.encoding))

    def open(self, name: bytes, sealed: object) -> TierValue | None:
        """Verify and unpack a value. Return None unless it was sealed under this name."""
        if type(sealed) is not bytes or not sealed.startswith(_VERSION):
            return None
        fields, encoding = sealed[: _FIELDS.size], memoryview(sealed)[_HEADER_BYTES:]
        mac = sealed[_FIELDS.size : _HEADER_BYTES]
        if not hmac.compare_digest(mac, self._sign(name, fields, encoding)):
            return None
        _, ttl_ns, cost_ns, tokens_digest = _FIELDS.unpack(fields)
        return TierValue(encoding, ttl_ns, int(cost_ns), tokens_digest)

    def _sign(self, name: bytes, fields: bytes, encoding: bytes | memoryview) -> bytes:
        mac = self._mac.copy()
        mac.update(name + fields + _core.nh_compress(encoding, self._nh_key))
        return mac.digest()
