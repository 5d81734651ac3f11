"""Parses addresses, and tells whether an address is on this host."""

import contextlib
import ipaddress
import os
import re
import socket
from pathlib import Path

_TCP = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.*-]+):(\d{1,5})", re.ASCII)


def split(address: object) -> tuple[str, int]:
    """Return the host and port, or ("", 0) for an IPC address."""
    if isinstance(address, str):
        if re.fullmatch(r"ipc://[^\0*]+", address):
            return "", 0
        if (match := _TCP.fullmatch(address)) and int(match[2]) < 65536:
            return match[1].strip("[]"), int(match[2])
    raise ValueError(f"{address!r} is not an address. Write tcp://HOST:PORT or ipc://PATH.")


def check_dialable(address: str) -> None:
    """Raise ValueError for an address that can only be bound, such as one with `*` or port 0."""
    host, port = split(address)
    if host and (not port or "*" in host or not (host[0].isalnum() or ":" in host)):
        raise ValueError(f"{address} cannot be dialled. Use the server's `address`, or its host.")


def to_bind(address: str) -> tuple[str, bool]:
    """Return an address that ZeroMQ can bind, and whether only this host can reach it."""
    host, port = split(address)
    if not host:
        return address, True
    try:
        ip = ipaddress.ip_address("0.0.0.0" if host == "*" else host)
    except ValueError:
        try:
            ip = ipaddress.ip_address(socket.gethostbyname(host))
        except OSError as error:
            raise OSError(f"cannot listen on {address}: {error}") from None
    return f"tcp://{f'[{ip}]' if ip.version == 6 else ip}:{port}", ip.is_loopback


def is_this_host(host: str) -> bool:
    if host in ("", "*"):
        return True
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))  # succeeds only for one of this host's addresses
        return True
    return False


def host_token() -> str:
    """Identify this boot and network namespace, or return "" if they cannot be read.

    Two processes with the same token can reach each other's abstract Unix sockets.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""
