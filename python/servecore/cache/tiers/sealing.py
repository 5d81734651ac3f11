"""Derives keys from a secret. `csrc/bind/tiers/sealer.h` says how they name and seal entries.

The disk tier's format includes every derivation here.
"""

import hashlib
import hmac

from servecore import _core

MIN_SECRET_BYTES = 16

# A name is the store's number for a model, a version or a function. ALL covers them all.
ALL = -1
Scope = tuple[int, int, int]  # the names under which a key can be invalidated
Tokens = dict[int, bytes]  # a fleet gives a name a new random token whenever it is invalidated

NO_TOKENS_DIGEST = _NO_TOKEN = bytes(16)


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


def new_codec(store: _core.Store, secret: bytes, default_ttl: float | None) -> _core.TierCodec:
    keys = derive(secret, "sealed values 1", _core.SEALER_KEY_BYTES)
    return _core.TierCodec(store, keys, default_ttl)


def tokens_digest(tokens: Tokens, scope: Scope) -> bytes:
    """Return the digest that a value must carry if nothing in its scope has been invalidated."""
    seen = b"".join([tokens.get(name, _NO_TOKEN) for name in (ALL, *scope)])
    return hashlib.blake2b(seen, digest_size=16).digest()
