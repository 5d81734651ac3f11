"""The flags of `servecore serve` for gRPC, which are Triton's."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from servecore.cli.values import parse_port

_DEFAULT_PORT = 8001


def add_options(option: Callable[..., None], boolean: dict[str, Any]) -> None:
    option("--allow-grpc", "BOOL", "serve gRPC (default: if --grpc-port is given)", **boolean)
    option("--grpc-address", "HOST", "the address for gRPC", default="127.0.0.1")
    option(
        "--grpc-port",
        "PORT",
        f"the port for gRPC; 0 picks a free port (default: {_DEFAULT_PORT})",
        type=parse_port,
    )
    option("--grpc-use-ssl", "BOOL", "serve gRPC over TLS", **boolean)
    option("--grpc-use-ssl-mutual", "BOOL", "also require client certificates", **boolean)
    option("--grpc-server-cert", "FILE", "the PEM certificate chain for gRPC", type=Path)
    option("--grpc-server-key", "FILE", "its private key, if that is another file", type=Path)
    option("--grpc-root-cert", "FILE", "the CA that signs gRPC clients' certificates", type=Path)


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of `Settings` that these flags set."""
    from servecore.serve.security import Tls

    if not (args.grpc_port is not None if args.allow_grpc is None else args.allow_grpc):
        return {"grpc_host": args.grpc_address, "grpc_port": None, "grpc_tls": None}
    import servecore.serve.grpc  # noqa: F401 (reports a missing extra before any model is loaded)

    tls, is_mutual = None, args.grpc_use_ssl_mutual
    if args.grpc_use_ssl or is_mutual:
        if not (cert := args.grpc_server_cert):
            raise ValueError("gRPC over TLS needs --grpc-server-cert")
        if is_mutual and not args.grpc_root_cert:
            raise ValueError("--grpc-use-ssl-mutual needs --grpc-root-cert")
        client_ca = args.grpc_root_cert if is_mutual else None
        tls = Tls(cert=cert, key=args.grpc_server_key or cert, client_ca=client_ca)
        tls.context()  # which names a file that cannot be used
    elif args.grpc_use_ssl is None and (args.grpc_server_cert or args.grpc_server_key):
        raise ValueError("--grpc-server-cert and --grpc-server-key need --grpc-use-ssl")
    return {
        "grpc_host": args.grpc_address,
        "grpc_port": _DEFAULT_PORT if args.grpc_port is None else args.grpc_port,
        "grpc_tls": tls,
    }
