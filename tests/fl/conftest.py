import numpy as np
import pytest

from servecore import fl


@pytest.fixture
def coordinate(stack):
    """Only a hang reaches the default deadline, which outlasts every test's own."""

    def coordinate(weights=None, *, address="tcp://127.0.0.1:0", **options):
        weights = {"w": np.zeros(3, np.float32)} if weights is None else weights
        return stack.enter_context(fl.Coordinator(address, weights, **{"deadline": 90} | options))

    return coordinate


@pytest.fixture
def connect(stack):
    def connect(coordinator, client_id, **options):
        address = getattr(coordinator, "address", coordinator)
        options = {"transport": "tcp", "timeout": 60} | options
        return stack.enter_context(fl.Client(address, client_id=client_id, **options))

    return connect


@pytest.fixture
def open_round():
    """Take a round as far as training, with all these clients told to join."""

    def open_round(coordinator, *clients):
        for client in clients:
            client.report()
        coordinator.set_strategies([client.client_id for client in clients])
        coordinator.send_strategies()
        return [client.wait_for_strategy() for client in clients]

    return open_round
