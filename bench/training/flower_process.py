"""Flower's server or one of its clients. flower.py runs this script in Flower's venv.

Flower is set up to be as fast as possible. Each client has one gRPC stream, instead of polling a
SuperLink. FedAvg works in place, `fit_round` is called directly, and there is no evaluation,
logging or TLS.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", FLWR_LOG_LEVEL="ERROR")


def serve(address: str, clients: int, tensors: int, elements: int) -> None:
    """For each number read from stdin, runs one warm-up round and times that many more."""
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import Server, SimpleClientManager
    from flwr.server.strategy import FedAvg
    from flwr.server.superlink.fleet.grpc_bidi.grpc_server import start_grpc_server

    strategy = FedAvg(
        min_fit_clients=clients,
        min_available_clients=clients,
        fraction_evaluate=0,
        accept_failures=False,
        inplace=True,
    )
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    rng = np.random.default_rng(0)
    weights = [rng.random(elements, np.float32) for _ in range(tensors)]
    server.parameters = ndarrays_to_parameters(weights)
    listener = start_grpc_server(client_manager=server.client_manager(), server_address=address)
    print("listening", flush=True)
    for line in sys.stdin:
        times = []
        for number in range(1 + int(line)):
            server.parameters = server.fit_round(number + 1, timeout=None)[0]
            times.append(time.perf_counter())
        first_elements = [float(tensor[0]) for tensor in parameters_to_ndarrays(server.parameters)]
        print(json.dumps([(times[-1] - times[0]) / int(line), first_elements]), flush=True)
    listener.stop(grace=0)


def run_client(address: str, index: int) -> None:
    from flwr.client import NumPyClient, start_client

    class Client(NumPyClient):  # type: ignore[misc]
        def fit(self, parameters: list[Any], config: object) -> tuple[Any, int, dict[str, float]]:
            for tensor in parameters:
                tensor[0] = index
            return parameters, index + 1, {}

    start_client(server_address=address, client=Client().to_client(), insecure=True, max_retries=1)


if __name__ == "__main__":
    role, address, *numbers = sys.argv[1:]
    if role == "server":
        serve(address, *map(int, numbers))
    else:
        run_client(address, *map(int, numbers))
