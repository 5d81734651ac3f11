"""Real Redis servers on loopback that a test can stop, restart and freeze, and a slow proxy.

SERVECORE_REDIS_SERVER names another program, such as valkey-server. If the program is not
installed, the test is skipped, or fails if SERVECORE_REQUIRE_REDIS=1.
"""

import contextlib
import datetime
import ipaddress
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis
from proxy import Proxy
from waiting import DEADLINE, eventually

HOST = "127.0.0.1"
SLOTS = 16384


def program():
    name = os.environ.get("SERVECORE_REDIS_SERVER", "redis-server")
    if path := shutil.which(name):
        return path
    if os.environ.get("SERVECORE_REQUIRE_REDIS") == "1":
        pytest.fail(f"{name} is not installed, and SERVECORE_REQUIRE_REDIS is set")
    pytest.skip(f"{name} is not installed, so the remote tier is not tested")


class Server(contextlib.ExitStack):
    """Runs until closed. `tls` is from `certify`, and `options` are the server's own arguments."""

    def __init__(self, *options, password=None, tls=None, clustered=False):
        super().__init__()
        self._command = [program(), "--bind", HOST, "--save", "", *options]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.port = self._reserve_port()
        self.url = f"redis{'s' if tls else ''}://{HOST}:{self.port}"
        self.socket = self.folder / "socket"
        self._command += ["--unixsocket", self.socket, "--port", 0 if tls else self.port]
        if password:
            self._command += ["--requirepass", password]
        if tls:
            self._command += ["--tls-port", self.port, "--tls-auth-clients", "no"]
            self._command += ["--tls-cert-file", tls, "--tls-key-file", tls.with_suffix(".key")]
        if clustered:
            self.bus_port = self._reserve_port()
            self._command += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        if clustered and tls:
            self._command += ["--tls-cluster", "yes", "--tls-ca-cert-file", tls]
        self.client = self.enter_context(
            redis.Redis(
                unix_socket_path=str(self.socket),
                password=password,
                socket_timeout=DEADLINE,
                protocol=2,
            )
        )
        self._process = None
        self.callback(self.stop)
        self.start()

    def start(self):
        """Start empty, or from the snapshot that `client.save()` made."""
        log = self.folder / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                map(str, self._command), cwd=self.folder, stdout=output, stderr=output
            )

        def is_ready():
            assert self._process.poll() is None, log.read_text()
            return "ready to accept connections" in log.read_text().lower()

        eventually(is_ready)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        self.client.connection_pool.disconnect()

    def restart(self):
        self.stop()
        self.start()

    @contextlib.contextmanager
    def dead(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def run(self, *command):
        return self.client.execute_command(*command)

    def _reserve_port(self):
        """Bind a socket that never listens, to keep the port while the server is down."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return holder.getsockname()[1]


class Cluster(contextlib.ExitStack):
    """Three primaries, which never mark one another as failed. `settings` go to each `Server`."""

    def __init__(self, **settings):
        super().__init__()
        with contextlib.ExitStack() as stack:
            node_timeout = ("--cluster-node-timeout", 600_000)
            self.nodes = [
                stack.enter_context(Server(*node_timeout, clustered=True, **settings))
                for _ in range(3)
            ]
            self.url = self.nodes[0].url
            for n, node in enumerate(self.nodes):
                node.run("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
                node.run("CLUSTER", "ADDSLOTSRANGE", SLOTS * n // 3, SLOTS * (n + 1) // 3 - 1)
            for node, other in itertools.combinations(self.nodes, 2):
                node.run("CLUSTER", "MEET", HOST, other.port, other.bus_port)
            self.wait_until_healthy()
            self.push(stack.pop_all())

    def wait_until_healthy(self):
        eventually(lambda: all(b"state:ok" in node.run("CLUSTER", "INFO") for node in self.nodes))

    def holder(self, key):
        (node,) = [node for node in self.nodes if key in node.client.keys()]  # noqa: SIM118
        return node

    @contextlib.contextmanager
    def migrating(self, key):
        """Move a key's slot to another node. Inside the block, only its keys have moved."""
        source = self.holder(key)
        target, third = (node for node in self.nodes if node is not source)
        slot = source.run("CLUSTER", "KEYSLOT", key)
        source_id, target_id = (node.run("CLUSTER", "MYID") for node in (source, target))
        target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        keys = source.run("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        source.run("MIGRATE", HOST, target.port, "", 0, DEADLINE * 1000, "KEYS", *keys)
        try:
            yield
        finally:
            for node in (target, source, third):
                node.run("CLUSTER", "SETSLOT", slot, "NODE", target_id)


class Link(Proxy):
    """A proxy to a server. Set `pause` to wait that long before each `piece` bytes of a reply."""

    def __init__(self, server):
        self.pause, self.piece = 0, 1 << 16
        super().__init__(f"tcp://{HOST}:{server.port}")
        self.url = self.address.replace("tcp://", "redis://")

    def _reply(self, target, data):
        while data:
            time.sleep(self.pause)
            data = data[target.send(data[: self.piece]) :]


def certify(path, address=HOST):
    """Write a self-signed certificate for an address, with its key beside it. Returns `path`."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.stem)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(addresses, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.with_suffix(".key").write_bytes(private)
    return path
