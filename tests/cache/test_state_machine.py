"""Seeded random operations, checked step by step against a plain Python model of the cache."""

import collections
import random

import numpy as np
import pytest

import servecore as sc

IDENTITIES = [(model, version) for model in "ab" for version in (None, 1, 2)]


class Machine:
    """Applies each operation to a cache and to an ordered dict, and compares the outcomes.

    The model does not know how many bytes an entry takes, so it learns from `len` how many
    entries a put displaced. Which ones they were is its own prediction, except with mixed sizes,
    where making one hole may take newer neighbours.
    """

    def __init__(self, cache, seed, lengths):
        self.cache, self.rng, self.lengths = cache, random.Random(seed), lengths
        self.entries = collections.OrderedDict()  # name -> response, oldest first
        self.epochs = collections.Counter()  # identity -> times forgotten
        self.keys = {}  # name -> key, for each name ever used
        self.recent = collections.deque(maxlen=40)
        self.views = collections.deque(maxlen=4)  # (view, what it must hold)
        self.counts = collections.Counter()

    def pick(self):
        """Return a new key or one made earlier, which may be out of date by now."""
        if self.recent and self.rng.random() < 0.4:
            name = self.rng.choice(self.recent)
        else:
            model, version = identity = self.rng.choice(IDENTITIES)
            request = self.rng.randrange(30)
            name = identity, self.epochs[identity], request
            self.keys[name] = self.cache.key(request, model=model, version=version)
            self.recent.append(name)
        return name, self.keys[name]

    def put(self):
        name, key = self.pick()
        identity, epoch, _ = name
        response = np.arange(self.rng.choice(self.lengths)) + self.rng.getrandbits(40)
        current = epoch == self.epochs[identity]
        assert self.cache.put(key, response) is current
        if current:
            self.counts["inserts"] += name not in self.entries
            self.entries.setdefault(name, response)
            self.entries.move_to_end(name)
            self.follow_displacement()

    def follow_displacement(self):
        displaced = len(self.entries) - len(self.cache)
        self.counts["displaced"] += displaced
        if len(self.lengths) == 1 and not self.views:
            self.drop_oldest(displaced)
        elif displaced:
            # Looking entries up from oldest to newest leaves their order as it was.
            gone = [name for name in self.entries if self.cache.get(self.keys[name]) is None]
            self.counts.update(hits=len(self.entries) - len(gone), misses=len(gone))
            self.counts["evictions"] += len(gone)
            for name in gone:
                del self.entries[name]

    def drop_oldest(self, count):
        self.counts["evictions"] += count
        for _ in range(count):
            self.entries.popitem(last=False)

    def get(self, copy=True):
        name, key = self.pick()
        found = self.cache.get(key, copy=copy)
        self.counts["hits" if name in self.entries else "misses"] += 1
        if name not in self.entries:
            assert found is None
            return
        self.entries.move_to_end(name)
        assert np.array_equal(found, self.entries[name])
        if not copy:
            self.views.append((found, self.entries[name]))

    def borrow(self):
        self.get(copy=False)

    def release(self):
        self.views.clear()

    def delete(self):
        name, key = self.pick()
        assert self.cache.delete(key) is (self.entries.pop(name, None) is not None)

    def evict(self):
        count = self.rng.randrange(4)
        expected = min(count, len(self.entries))
        assert self.cache.evict(count) == expected
        self.drop_oldest(expected)

    def invalidate(self):
        model, version = self.rng.choice(IDENTITIES)
        self.cache.invalidate(model, version)
        self.forget([(m, v) for m, v in IDENTITIES if m == model and version in (None, v)])

    def clear(self):
        self.cache.clear()
        self.forget(IDENTITIES)

    def forget(self, identities):
        self.epochs.update(identities)
        for name in [name for name in self.entries if name[0] in identities]:
            del self.entries[name]

    def step(self):
        weights = {self.put: 450, self.get: 350, self.borrow: 40, self.release: 60}
        weights |= {self.delete: 40, self.evict: 20, self.invalidate: 5, self.clear: 1}
        self.rng.choices(list(weights), list(weights.values()))[0]()

        stats = self.cache.stats()
        assert len(self.cache) == stats.entries == len(self.entries)
        for counter in ("hits", "misses", "inserts", "evictions"):
            assert getattr(stats, counter) == self.counts[counter], counter
        assert stats.lookups == stats.hits + stats.misses
        assert sum(r.nbytes for r in self.entries.values()) <= stats.used_bytes <= stats.capacity
        assert all(np.array_equal(view, expected) for view, expected in self.views)


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(3, 800), *(pytest.param(seed, 4000, marks=pytest.mark.slow) for seed in range(3))],
)
@pytest.mark.parametrize(
    ("size", "lengths", "under_pressure"),
    [
        ("8MiB", [0, 1, 50, 1000], False),
        ("256KiB", [1000], True),
        ("256KiB", [0, 3, 100, 700, 1500, 2500], True),
    ],
    ids=["roomy", "one size", "mixed sizes"],
)
def test_cache_behaves_like_its_model(size, lengths, under_pressure, seed, steps):
    with sc.Cache(size) as cache:
        empty = cache.stats().used_bytes
        machine = Machine(cache, seed, lengths)
        for _ in range(steps):
            machine.step()
        assert (machine.counts["displaced"] > 0) is under_pressure

        machine.release()
        machine.clear()
        assert cache.stats().used_bytes == empty
