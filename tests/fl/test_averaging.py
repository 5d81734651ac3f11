"""FedAvg, on any tree."""

import collections
import dataclasses
import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from servecore import fl

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    kernel: np.ndarray
    activation: str


def average(*terms):
    updates = [
        fl.Update(client_id=str(index), weights=weights, examples=examples)
        for index, (weights, examples) in enumerate(terms)
    ]
    return fl.fedavg(terms[0][0], updates)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_the_mean_is_weighted_by_examples_and_rounded_once(dtype):
    rng, counts = np.random.default_rng(0), [1, 2, 5, 0, 56]
    rows = rng.normal(size=(5, 3, 23_000)) * (1 + 2j if dtype is np.complex64 else 1)
    rows = rows.astype(dtype)
    wide = rows.astype(complex if dtype is np.complex64 else float)
    expected = np.average(wide, axis=0, weights=counts).astype(dtype)
    assert average(*zip(rows, counts, strict=True)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("counts", [[3], [3, 7, 11, 13, 17]])
def test_a_frozen_layer_does_not_drift(dtype, counts):
    frozen = np.random.default_rng(0).normal(size=1000).astype(dtype)
    frozen[:3] = -np.inf, np.finfo(dtype).min, -0.0
    assert average(*((frozen, count) for count in counts)).tobytes() == frozen.tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_get_the_exact_mean_to_the_nearest(dtype):
    limits, counts = np.iinfo(dtype), [3, 1_000_000, 4]
    rows = np.random.default_rng(0).integers(limits.min, limits.max, (3, 50), dtype, endpoint=True)
    expected = [
        round(Fraction(sum(int(v) * n for v, n in zip(column, counts, strict=True)), sum(counts)))
        for column in rows.T
    ]
    mean = average(*zip(rows, counts, strict=True))
    assert (mean.dtype, mean.tolist()) == (dtype, expected)


def test_the_order_of_arrival_changes_no_bit(coordinate, connect, open_round):
    values = {"a": 1e16, "b": 1.0, "c": -1e16}  # whose sum depends on its order
    coordinator = coordinate(np.zeros(1), clients=3)
    clients = [connect(coordinator, name) for name in values]
    results = set()
    for order in itertools.permutations(clients):
        open_round(coordinator, *order)
        for client in order:
            client.send_update(np.array([values[client.client_id]]), 1)
        updates = coordinator.collect_updates()
        coordinator.complete_round()
        results.add(coordinator.weights.tobytes())
        results.add(fl.fedavg(np.zeros(1), [updates[each.client_id] for each in order]).tobytes())
    assert len(results) == 1


def test_any_tree_goes_through_a_round(coordinate, connect, open_round, assert_same):
    def tree(n):
        return {
            "layers": [Layer(np.full((2, 3), n, np.float32).T, "relu"), None],
            "pair": Pair(float(n), (n, np.float16(n), np.empty((0, 2)))),
            "a.b": np.array(n),
            "a": {"b": np.array([n, -n], np.int8), 7: b"constant"},
            "seen": np.array([n > 0, n < 1]),
            "classes": np.array(["cat", "dog"]),
        }

    coordinator = coordinate(tree(1), clients=2)
    a, b = connect(coordinator, "a"), connect(coordinator, "b")
    assert_same(open_round(coordinator, a, b)[0].weights, tree(1))
    a.send_update(tree(0), 1)
    b.send_update(dict(reversed(tree(4).items())), 3)
    coordinator.complete_round()
    assert_same(coordinator.weights, tree(3))


def test_a_state_dict_with_integer_buffers_trains_and_resumes(
    coordinate, connect, open_round, assert_same, tmp_path
):
    torch = pytest.importorskip("torch")

    def network():
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)
        model = torch.nn.Sequential(*layers)
        model.register_buffer("narrow", torch.ones(3, dtype=torch.bfloat16))
        return model

    coordinator = coordinate(network().state_dict(), clients=2, checkpoints=tmp_path)
    clients, models = [connect(coordinator, name) for name in "ab"], [network(), network()]
    strategies = open_round(coordinator, *clients)
    for client, model, strategy, steps in zip(clients, models, strategies, [1, 3], strict=True):
        model.load_state_dict(strategy.weights)
        model.narrow *= steps
        for _ in range(steps):
            model(torch.randn(8, 4))
        client.send_update(model.state_dict(), steps, {"loss": torch.tensor(0.5)})
    coordinator.complete_round()

    state = coordinator.weights
    assert_same(state["1.num_batches_tracked"], torch.tensor(3))
    assert_same(state["narrow"], torch.full((3,), 2.5, dtype=torch.bfloat16))
    means = [model[1].running_mean for model in models]
    torch.testing.assert_close(state["1.running_mean"], (means[0] + 3 * means[1]) / 4)
    assert state._metadata == network().state_dict()._metadata
    coordinator.close()
    resumed = coordinate(network().state_dict(), clients=2, checkpoints=tmp_path)
    assert_same(resumed.weights, state)
    resumed.close(finish=False)


def test_jax_arrays_stay_jax_arrays(assert_same):
    jnp = pytest.importorskip("jax.numpy")
    mean = average(({"w": jnp.zeros(2)}, 1), ({"w": jnp.ones(2)}, 3))
    assert_same(mean, {"w": jnp.array([0.75, 0.75])})


def test_updates_that_cannot_be_averaged_are_named():
    with pytest.raises(ValueError, match="no examples"):
        average((np.ones(2), 0))
    with pytest.raises(ValueError, match=r"update of '1', 'weights' has shape \(3,\)"):
        average((np.ones(2), 1), (np.ones(3), 1))
    with pytest.raises(ValueError, match="same client_id"):
        fl.fedavg(1.0, [fl.Update(client_id="a", weights=1.0, examples=1)] * 2)
    with pytest.raises(ValueError, match="cycle"):
        average(((cycle := [], cycle.append(cycle)), 1))
