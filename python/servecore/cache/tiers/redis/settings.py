"""`Redis`, the settings of a remote tier, and their translation into redis-py's options."""

import dataclasses
import math
import re
from typing import Any
from urllib.parse import urlsplit

from servecore.cache.size import parse_size
from servecore.cache.tiers.sealing import derive
from servecore.extras import require

# What a URL's query may set. The rest of redis-py's options would change how replies are read.
_URL_OPTIONS = re.compile(
    r"host|port|path|db|username|password|connection_class|client_name|ssl_\w+"
)


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Redis:
    """A Redis or Valkey server, or any node of a cluster, for `Cache(remote=...)`.

    `url` is redis://, rediss:// or unix://, as in redis-py. A server that is silent for `timeout`
    seconds is skipped until it recovers. Other hosts' invalidations take effect here within
    `sync_seconds`. The server keeps an entry for at most `max_ttl` seconds. At most `queue_size`
    bytes of writes wait to be sent, and any more are dropped. Every key starts with `prefix`.
    """

    url: str
    _: dataclasses.KW_ONLY
    password: str | None = None
    timeout: float = 0.25
    sync_seconds: float = 1.0
    max_ttl: float = 86400
    queue_size: int | str = "64MiB"
    prefix: str = "servecore"

    def __post_init__(self) -> None:
        for name in ("timeout", "sync_seconds", "max_ttl"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be more than 0 seconds, not {getattr(self, name)}")
        if not isinstance(self.prefix, str):
            raise TypeError(f"prefix must be a str, not {type(self.prefix).__name__}")
        if not isinstance(self.password, str | None):
            raise TypeError(f"password must be a str, not {type(self.password).__name__}")
        parse_size(self.queue_size, "queue_size")
        connection_options(self)

    def __repr__(self) -> str:
        return f"Redis({describe_address(connection_options(self))!r})"


def connection_options(remote: Redis) -> dict[str, Any]:
    """Return redis-py's arguments for one connection, with its `connection_class`."""
    connection = require("redis.connection", extra="redis")
    if not isinstance(remote.url, str):
        raise TypeError(f"url must be a str, not {type(remote.url).__name__}")
    # An unescaped "/", "?" or "#" spills the password into other parts of the URL, so the error
    # message must not quote any part of it.
    try:
        options: dict[str, Any] = connection.parse_url(remote.url)
        parts = urlsplit(remote.url)
        is_valid = not parts.fragment and all(map(_URL_OPTIONS.fullmatch, options))
        is_valid &= "@" not in parts.query
        is_valid &= parts.scheme == "unix" or bool(re.fullmatch(r"/?\d*", parts.path))
        if is_valid:
            options.setdefault("connection_class", connection.Connection)(
                **{name: value for name, value in options.items() if name != "connection_class"}
            )
    except (TypeError, ValueError, connection.RedisError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            "the URL must be redis://[[user]:password@]host[:port][/db], the same with rediss:// "
            "and any ssl_... options in its query, or unix://path. Percent-encode a password, or "
            "give it as password=."
        )
    if "path" not in options:
        options = {"host": "localhost", "port": 6379} | options
    if parts.scheme == "rediss":  # by default, redis-py 5 does not check the host name
        options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
    if remote.password is not None:
        options["password"] = remote.password
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), remote.timeout)
    return options | timeouts | {"protocol": 2}


def fleet_id(remote: Redis, secret: bytes) -> bytes:
    """Return 8 bytes that identify the server, the database, the prefix and the secret."""
    options = connection_options(remote)
    location = describe_address(options), options.get("db", 0), remote.prefix
    return derive(secret, f"place {location}", 8)


def describe_address(options: dict[str, Any]) -> str:
    return str(options["path"]) if "path" in options else f"{options['host']}:{options['port']}"
