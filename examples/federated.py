"""Trains a digit classifier on five client processes, each of which sees mostly two digits.

The result is compared with the same network trained centrally on all the data. Exits with 1 if the
federated accuracy is more than 2 points lower. With --kill, one client is killed halfway.

The data are the UCI "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998),
as shipped with scikit-learn.
"""

import argparse
import multiprocessing
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore import fl

CLIENTS = 5
ROUNDS = 100
EPOCHS = 1  # in a round
HIDDEN = 64
BATCH = 32
LEARNING_RATE = 0.5
OWN_SHARE = 0.7  # This share of a digit's images goes to one client. The rest is spread unevenly.
TOLERANCE = 0.02

Weights = dict[str, NDArray[Any]]
Data = tuple[NDArray[Any], NDArray[Any]]  # images and labels


def load() -> tuple[Data, Data]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 0.6).astype(np.float32)  # roughly centred
    train, test = train_test_split(range(len(labels)), stratify=labels, random_state=0)
    return (images[train], labels[train]), (images[test], labels[test])


def split_by_label(data: Data) -> list[Data]:
    (images, labels), rng = data, np.random.default_rng(0)
    owners = np.empty(len(labels), int)
    for digit in range(10):
        shares = (1 - OWN_SHARE) * rng.dirichlet(np.ones(CLIENTS))
        shares[digit % CLIENTS] += OWN_SHARE
        owners[labels == digit] = rng.choice(CLIENTS, np.sum(labels == digit), p=shares)
    return [(images[owners == index], labels[owners == index]) for index in range(CLIENTS)]


def initial_weights() -> Weights:
    rng = np.random.default_rng(0)
    return {
        "hidden": rng.normal(0, (2 / 64) ** 0.5, (64, HIDDEN)).astype(np.float32),
        "hidden_bias": np.zeros(HIDDEN, np.float32),
        "output": rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10)).astype(np.float32),
        "output_bias": np.zeros(10, np.float32),
    }


def forward(weights: Weights, images: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    hidden = np.maximum(images @ weights["hidden"] + weights["hidden_bias"], 0)
    logits = hidden @ weights["output"] + weights["output_bias"]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, exponentials / exponentials.sum(axis=1, keepdims=True)


def accuracy(weights: Weights, data: Data) -> float:
    return float(np.mean(forward(weights, data[0])[1].argmax(axis=1) == data[1]))


def fit(weights: Weights, data: Data, epochs: int, seed: int) -> Weights:
    """Runs SGD on the weights, in place."""
    (images, labels), rng = data, np.random.default_rng(seed)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // BATCH):
            hidden, error = forward(weights, images[batch])
            error[np.arange(len(batch)), labels[batch]] -= 1
            error *= LEARNING_RATE / len(batch)
            hidden_error = (error @ weights["output"].T) * (hidden > 0)
            weights["output"] -= hidden.T @ error
            weights["output_bias"] -= error.sum(axis=0)
            weights["hidden"] -= images[batch].T @ hidden_error
            weights["hidden_bias"] -= hidden_error.sum(axis=0)
    return weights


def run_client(address: str, client_id: str, data: Data) -> None:
    def train(weights: Weights, config: dict[str, Any]) -> tuple[Weights, int, dict[str, float]]:
        metrics = {"accuracy": accuracy(weights, data)}  # the global model on this client's data
        return fit(weights, data, config["epochs"], seed=config["round"]), len(data[1]), metrics

    fl.Client(address, client_id=client_id).run(train, report={"device": "cpu"})


def federate(shards: list[Data], *, kill: bool) -> Weights:
    with fl.Coordinator(
        "tcp://127.0.0.1:0",
        initial_weights(),
        clients=CLIENTS,
        min_clients=CLIENTS - 1,
        deadline=60,
        config={"epochs": EPOCHS},
    ) as coordinator:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Idle BLAS threads would compete for the cores.
        spawn = multiprocessing.get_context("spawn").Process
        processes = [
            spawn(
                target=run_client, args=(coordinator.address, f"site-{index}", shard), daemon=True
            )
            for index, shard in enumerate(shards)
        ]
        for process in processes:
            process.start()
        if kill:
            coordinator.run(rounds=ROUNDS // 2, finish=False)
            processes[0].kill()
        weights: Weights = coordinator.run(rounds=ROUNDS)
        print(f"The last round had {', '.join(coordinator.history[-1].participants)}")
    for process in processes:
        process.join(60)
    return weights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill", action="store_true", help="kill one client halfway")
    kill = parser.parse_args().kill
    train, test = load()
    shards = split_by_label(train)
    for index, (_, labels) in enumerate(shards):
        print(f"site-{index} has of each digit {np.bincount(labels, minlength=10)}", flush=True)
    federated = accuracy(federate(shards, kill=kill), test)
    central = accuracy(fit(initial_weights(), train, ROUNDS * EPOCHS, seed=0), test)
    alone = max(accuracy(fit(initial_weights(), s, ROUNDS * EPOCHS, seed=0), test) for s in shards)
    print(f"Test accuracy: federated {federated:.1%}, centralised {central:.1%}, alone {alone:.1%}")
    return int(federated < central - TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
