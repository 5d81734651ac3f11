"""A call between two processes, beside torch.distributed.rpc, grpcio and a bare socket.

The small call echoes 64 bytes. The large one carries 64 MiB one way, and returns its last 64 bytes.
"""

import contextlib
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from bench.harness import fastest, interleave, require
from bench.processes import HOST, PATIENCE, Program, Team, join_torch_rpc, seconds_each
from bench.table import MIB, Row, speed_up
from servecore import rpc

SMALL, LARGE = 64, 64 * MIB
CALLS = {SMALL: 100, LARGE: 2}  # in a round
ROUNDS = {SMALL: 41, LARGE: 15}
_GRPC_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def tail(data: Any) -> Any:
    return data[-SMALL:]


def torch_tail(tensor: Any) -> Any:
    return tensor if len(tensor) == SMALL else tail(tensor).clone()  # or all of it would go back


def _drive(call: Callable[[Any], Any], convert: Callable[[Any], Any] = lambda x: x) -> Program:
    rng, payloads = np.random.default_rng(0), {}
    for size in CALLS:
        array = rng.integers(256, size=size, dtype=np.uint8)
        payloads[size] = convert(array)
        require(list(call(payloads[size])) == list(tail(array)), "the payload arrives")
    size = yield
    while True:
        size = yield seconds_each(partial(call, payloads[size]), CALLS[size])


def serve_ours(keys: dict[str, Any]) -> Program:
    with rpc.Server(peer_timeout=PATIENCE, **keys) as server:
        server.register("tail", tail)
        yield server.address


def drive_ours(address: str, options: dict[str, Any]) -> Program:
    with rpc.Client(address, peer_timeout=PATIENCE, **options) as client:
        yield from _drive(partial(client.call, "tail"))


def serve_torch(store: str, tcp_only: bool) -> Program:
    join_torch_rpc(0, 2, store, tcp_only=tcp_only)
    yield


def drive_torch(store: str, tcp_only: bool) -> Program:
    import torch

    torch_rpc = join_torch_rpc(1, 2, store, tcp_only=tcp_only)
    server = torch_rpc.get_worker_info("0")
    yield from _drive(lambda x: torch_rpc.rpc_sync(server, torch_tail, (x,)), torch.from_numpy)


def serve_grpc() -> Program:
    import grpc

    server = grpc.server(ThreadPoolExecutor(4), options=_GRPC_OPTIONS)
    methods = {"tail": grpc.unary_unary_rpc_method_handler(lambda data, _: tail(data))}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    yield port


def drive_grpc(port: int) -> Program:
    """It is given bytes that are ready, with no protobuf and no conversion to pay for."""
    import grpc

    with grpc.insecure_channel(f"{HOST}:{port}", options=_GRPC_OPTIONS) as channel:
        yield from _drive(channel.unary_unary("/bench/tail"), bytes)


def serve_socket() -> Program:
    def answer(listener: socket.socket) -> None:
        connection, room = listener.accept()[0], memoryview(bytearray(LARGE))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while size := int.from_bytes(connection.recv(8, socket.MSG_WAITALL)):
            connection.recv_into(room, size, socket.MSG_WAITALL)
            connection.sendall(tail(room[:size]))

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(answer, listener)
        yield listener.getsockname()[1]


def drive_socket(port: int) -> Program:
    def call(array: Any) -> bytes:
        connection.sendmsg([len(array).to_bytes(8), array])
        return connection.recv(SMALL, socket.MSG_WAITALL)

    with socket.create_connection((HOST, port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield from _drive(call)


@contextlib.contextmanager
def _teams() -> Iterator[dict[str, Team]]:
    ours, theirs = rpc.Keys.generate(), rpc.Keys.generate()
    guarded = {"keys": theirs, "allowed": [ours.public]}
    encrypted = {"transport": "tcp", "keys": ours, "server_key": theirs.public}
    pairs: dict[str, tuple[Callable[[], Program], Callable[[Any], Program]]] = {
        "tcp": (partial(serve_ours, {}), partial(drive_ours, options={"transport": "tcp"})),
        "ipc": (partial(serve_ours, {}), partial(drive_ours, options={})),
        "curve": (partial(serve_ours, guarded), partial(drive_ours, options=encrypted)),
        "grpcio": (serve_grpc, drive_grpc),
        "a bare socket": (serve_socket, drive_socket),
    }
    with contextlib.ExitStack() as stack:
        teams = {}
        for name, (serve, drive) in pairs.items():
            team = teams[name] = stack.enter_context(Team())
            team.start(drive, team.start(serve).answer()).answer()
            team.signal(signal.SIGSTOP)
        for name, tcp_only in (("torch, TCP", True), ("torch, default channels", False)):
            team = teams[name] = stack.enter_context(Team())
            store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
            team.start(serve_torch, store, tcp_only)
            team.start(drive_torch, store, tcp_only).answer()
            team.signal(signal.SIGSTOP)
        yield teams


def measure() -> Iterator[Row]:
    with _teams() as teams:
        for size, what in ((SMALL, "RPC, 64 B round trip"), (LARGE, "RPC, 64 MiB one way")):
            rounds = {name: team.round(size) for name, team in teams.items()}
            medians = interleave(rounds, ROUNDS[size])
            for how, ours, peer, target in (
                ("TCP", "tcp", "torch, TCP", 2 if size == SMALL else 1.3),
                ("TCP", "tcp", "grpcio", 2 if size == SMALL else None),
                ("TCP", "tcp", "a bare socket", None),
                ("one host", "ipc", "torch, default channels", 1),
                ("TCP with CURVE", "curve", "torch, TCP", None),
            ):
                timing = fastest(medians, [peer])
                yield speed_up(f"{what}, {how}", medians[ours], timing, at_least=target)
