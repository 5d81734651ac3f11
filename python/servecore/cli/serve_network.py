"""The flags of `servecore serve` that say who may connect, and what a client may cost."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servecore.cache.size import parse_size
from servecore.cli.values import parse_port, parse_positive

_TOKEN_VARIABLE = "SERVECORE_AUTH_TOKEN"
_BODIES_IN_FLIGHT = 4


def add_options(option: Callable[..., None], boolean: dict[str, Any]) -> None:
    option("--http-server-cert", "FILE", "serve HTTPS with this PEM certificate chain", type=Path)
    option("--http-server-key", "FILE", "its private key, if that is another file", type=Path)
    option("--http-root-cert", "FILE", "require client certificates that this CA signed", type=Path)
    option(
        "--auth-token-file",
        "FILE",
        f"require this bearer token on all but the health routes; or set {_TOKEN_VARIABLE}",
        type=Path,
    )
    option(
        "--max-connections",
        "N",
        "how many connections each worker keeps, for each protocol",
        type=parse_positive,
        default=10_000,
    )
    option(
        "--header-timeout-secs",
        "SECONDS",
        "how long a client may take to send a request's headers",
        type=float,
        default=20,
    )
    option(
        "--http-max-bytes-in-flight",
        "BYTES",
        f"how much of large bodies a worker holds (default: {_BODIES_IN_FLIGHT} of the largest)",
    )
    option("--access-log", "BOOL", "log a line for each request", default=False, **boolean)
    option("--allow-metrics", "BOOL", "serve /metrics", default=True, **boolean)
    option("--metrics-port", "PORT", "also serve /metrics on a port of its own", type=parse_port)


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Settings` that these flags set."""
    from servecore.serve.security import Tls

    tls = None
    if cert := args.http_server_cert:
        tls = Tls(cert=cert, key=args.http_server_key or cert, client_ca=args.http_root_cert)
        tls.context()  # so that a bad file is reported before any model is loaded
    elif args.http_server_key or args.http_root_cert:
        raise ValueError("--http-server-key and --http-root-cert need --http-server-cert")
    if not 0 < args.header_timeout_secs < math.inf:
        raise ValueError(
            f"--header-timeout-secs must be more than 0, not {args.header_timeout_secs}"
        )
    in_flight = _BODIES_IN_FLIGHT * parse_size(args.http_max_input_size, "--http-max-input-size")
    if args.http_max_bytes_in_flight is not None:
        in_flight = parse_size(args.http_max_bytes_in_flight, "--http-max-bytes-in-flight")
    return {
        "allow_metrics": args.allow_metrics,
        "metrics_port": args.metrics_port,
        "http_tls": tls,
        "token": _token(args.auth_token_file),
        "max_connections": args.max_connections,
        "header_timeout": args.header_timeout_secs,
        "max_bytes_in_flight": in_flight,
        "access_log": args.access_log,
    }


def _token(file: Path | None) -> bytes | None:
    """An empty token is an error, since a secret that failed to arrive must not open the server."""
    text = file.read_text(encoding="utf-8-sig") if file else os.environ.get(_TOKEN_VARIABLE)
    if text is None:
        return None
    if len(text.split()) != 1 or not text.isascii():
        raise ValueError(f"{file or _TOKEN_VARIABLE} must hold one token, in ASCII with no spaces")
    return text.strip().encode()
