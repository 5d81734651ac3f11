"""Feeds damaged encodings to the decoders of values and of rows.

A decoder may accept or refuse each one. It may not trip a sanitizer, exhaust memory or import
anything, and what it accepts must be readable to its last byte.
"""

import contextlib
import inspect
import random

import numpy as np

import corpus
import servecore as sc
from servecore import _core

EDGES = [0, 1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 255, 1024, 1025]
EDGES += [2**bits + step for bits in (24, 31, 32, 60, 61, 62, 63, 64) for step in (-1, 0)]
KINDS = 20  # every Kind of the encoding, and an invalid one


def leb128(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + leb128(number >> 7)


def damage(rng, data, other):
    """Replace a slice of `data`, possibly empty, with bytes likely to reach an edge case."""
    start = rng.randint(0, len(data) if rng.random() < 0.5 else min(len(data), 24))
    source = rng.randint(0, len(other))
    width, new = rng.choice(
        [
            (1, rng.randbytes(1)),
            (1, bytes([rng.randrange(KINDS)])),
            (1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])),
            (1, leb128(rng.choice(EDGES))),
            (2, leb128(rng.choice(EDGES)) + leb128(rng.choice(EDGES))),
            (8, (rng.choice(EDGES) % 2**64).to_bytes(8, "little")),
            (rng.randint(0, 8), other[source : source + rng.randint(0, 24)]),
            (0, data[start : start + rng.randint(1, 4)] * rng.choice([1, 2, 70])),
            (len(data), other[source:]),
            (len(data), b""),
        ]
    )
    return data[:start] + new + data[start + width :]


def damage_frame(rng, head, other):
    """Damage the skeleton at the start of a row's head, and update its length to match."""
    if len(head) < 2 or head[1] > 127:
        return head
    skeleton = damage(rng, head[2 : 2 + head[1]], other)
    return head[:1] + leb128(len(skeleton)) + skeleton + head[2 + head[1] :]


def read_all(tree):
    """Read every byte of a decoded tree, by encoding it, so that the sanitizers check it."""
    # Damage can leave a value that is safe, but whose own codec would refuse it.
    with contextlib.suppress(TypeError):
        _core.encode(tree)


class Fuzzer:
    def __init__(self, seed, last_input):
        self._rng, self._last_input = random.Random(seed), last_input
        self._values, self._rows = corpus.values(), corpus.rows()
        function = sc.Cache("1MiB").memoize_rows("xs", model="m", version=1)(lambda xs: xs)
        self._arguments = inspect.getclosurevars(function).nonlocals["arguments"]

    def mutate(self, flat, seeds):
        rng, (head, body) = self._rng, corpus.split(flat)
        other = corpus.split(rng.choice(seeds))[0]
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            if (choice := rng.random()) < 0.15:
                body = rng.choice([b"", body + bytes(64), damage(rng, body, other)])
            elif choice < 0.5 and seeds is self._rows:
                head = damage_frame(rng, head, other)
            else:
                head = damage(rng, head, other)
        flat = corpus.join(head, body)
        return damage(rng, flat, other) if rng.random() < 0.05 else flat

    def exact(self, flat):
        """Record an input, and copy it to a buffer of its exact size, so ASan sees overreads."""
        self._last_input.seek(0)
        self._last_input.write(flat)
        self._last_input.truncate()
        return np.frombuffer(flat, "u1").copy()

    def value(self):
        flat = self.mutate(self._rng.choice(self._values), self._values)
        try:
            tree = _core.decode(self.exact(flat))
        except (MemoryError, SystemError):
            raise
        except Exception:
            return "values refused"
        read_all(tree)
        return "values accepted"

    def row(self):
        """Decode a batch of rows. The first sets the output's layout, which the rest must fit."""
        rng, seed = self._rng, self._rng.choice(self._rows)
        batch = self._arguments.look_up(([0, 1, 2, 0],), {})
        mutant, outcome = self.mutate(seed, self._rows), "rows accepted"
        for key in list(batch.missing):
            flat = rng.choice([mutant, mutant, seed])
            try:
                if not batch.set_row(key, self.exact(flat)):
                    assert flat is mutant or len(batch.missing) < 3
                    outcome = "rows refused"
                    batch.set_row(key, self.exact(seed))
            except ValueError as error:
                assert "do not fit together" in str(error)
                outcome = "rows refused"
        try:
            output = batch.output()
        except (MemoryError, SystemError):
            raise
        except Exception:
            return "rows not built"
        read_all(output)
        return outcome
