"""Trains a digit classifier on a parameter server, and then in one process for comparison.

There are two trainers and two shards. Each (pixel, brightness) pair is an id in an embedding table,
and a dense layer reads the sum of an image's embeddings.

The data is scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from servecore import ps
from servecore.ps.torch import Embedding

TRAINERS, EPOCHS, BATCH, DIM, RATE, LEVELS = 2, 8, 64, 32, 0.05, 5

torch.set_num_threads(1)
digits = load_digits()
all_ids = torch.arange(64) * LEVELS + torch.tensor(digits.data / 4).round().long()
train_ids, test_ids, train_labels, test_labels = train_test_split(
    all_ids, torch.tensor(digits.target), random_state=0
)


def batches() -> Iterator[Tensor]:
    order = torch.Generator().manual_seed(0)
    for _ in range(EPOCHS):
        yield from torch.split(torch.randperm(len(train_ids), generator=order), BATCH)[:-1]


def initial_head() -> Tensor:
    return torch.randn(DIM, 10, generator=torch.Generator().manual_seed(0)).div(DIM**0.5)


def scores(embedding: Callable[[Tensor], Tensor], head: Tensor, ids: Tensor) -> Tensor:
    return embedding(ids).sum(dim=1).relu() @ head


def accuracy(embedding: Callable[[Tensor], Tensor], head: Tensor) -> float:
    with torch.no_grad():
        return float((scores(embedding, head, test_ids).argmax(1) == test_labels).float().mean())


def train_on_shards(rank: int, addresses: list[str]) -> float:
    with ps.Client(addresses, rank=rank) as trainer:
        pixels = Embedding(trainer.table("pixels", dim=DIM, optimizer=ps.Adagrad(RATE), scale=0.05))
        head = trainer.dense("head", init=initial_head(), optimizer=ps.Adagrad(RATE))
        for batch in batches():
            share, weights = batch[rank::TRAINERS], torch.from_numpy(head.pull()).requires_grad_()
            logits = scores(pixels, weights, train_ids[share])
            torch.autograd.backward(nn.functional.cross_entropy(logits, train_labels[share]))
            head.push(weights.grad)
            trainer.step()
        return accuracy(pixels, torch.from_numpy(head.pull()))


def train_locally() -> float:
    torch.manual_seed(0)
    pixels, head = nn.Embedding(64 * LEVELS, DIM), initial_head().requires_grad_()
    nn.init.uniform_(pixels.weight, -0.05, 0.05)
    optimizer = torch.optim.Adagrad([pixels.weight, head], lr=RATE)
    for batch in batches():
        optimizer.zero_grad()
        logits = scores(pixels, head, train_ids[batch])
        torch.autograd.backward(nn.functional.cross_entropy(logits, train_labels[batch]))
        optimizer.step()
    return accuracy(pixels, head)


def main() -> None:
    with (
        ps.Server(trainers=TRAINERS) as first,
        ps.Server(trainers=TRAINERS) as second,
        ProcessPoolExecutor(TRAINERS, multiprocessing.get_context("spawn")) as pool,
    ):
        addresses = [first.address, second.address]
        on_shards, _ = pool.map(train_on_shards, range(TRAINERS), [addresses] * TRAINERS)
    print(f"two trainers, two shards: {on_shards:.1%}")
    print(f"one process:              {train_locally():.1%}")


if __name__ == "__main__":
    main()
