"""Checks that the tests of each library's codecs share."""

import collections
import copy
import random
import warnings

import numpy as np

from servecore import _core
from servecore.values import nodes

Node = collections.namedtuple("Node", "name children")

EDGES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 127, 255, 2**31 - 1, 2**31, 2**40, 2**63 - 1]
LEAVES = [None, True, "", "x", b"", 1.5, (), [], {}, np.zeros((2, 2)), np.array([None, "a"])]


def colliding(cache, values):
    """Return the groups of names whose values share a key."""
    names = collections.defaultdict(list)
    for name, value in values.items():
        names[cache.key(value, model="m")].append(name)
    return [group for group in names.values() if len(group) > 1]


def take_apart(value):
    """Return the tree that is encoded for a value, with a Node for each object."""
    if type(value) in (list, tuple):
        return type(value)(map(take_apart, value))
    if type(value) is dict:
        return {name: take_apart(item) for name, item in value.items()}
    if _core.encode(value)[9] != 11:  # the encoding's first kind is not kNode
        return value
    name, children, _ = nodes.split(value)
    return Node(name, take_apart(children))


def put_together(tree):
    """Do what the decoder does with such a tree."""
    if type(tree) is Node:
        return nodes.resolve(tree.name).rebuild(tuple(map(put_together, tree.children)))
    if type(tree) in (list, tuple):
        return type(tree)(map(put_together, tree))
    if type(tree) is dict:
        return {name: put_together(item) for name, item in tree.items()}
    return copy.copy(tree)


def _places(tree, path=()):
    yield path, tree
    if type(tree) is Node:
        yield from list(_places(tree.children, (*path, 1)))[1:]
    elif type(tree) in (list, tuple, dict):
        for step, child in tree.items() if type(tree) is dict else enumerate(tree):
            yield from _places(child, (*path, step))


def _replaced(tree, path, new):
    if not path:
        return new
    items = dict(tree) if type(tree) is dict else list(tree)
    items[path[0]] = _replaced(items[path[0]], path[1:], new)
    return Node(*items) if type(tree) is Node else type(tree)(items)


def _damaged(rng, old, others):
    if rng.random() < 0.25:
        return rng.choice([rng.choice(others), rng.choice(LEAVES), rng.choice(EDGES)])
    if type(old) is np.ndarray and old.size and not old.dtype.hasobject:
        changed = old.copy()
        changed.reshape(-1).view("u1")[rng.randrange(old.nbytes)] = rng.choice([0, 1, 9, 127, 255])
        return rng.choice([changed, changed, changed, old.ravel()[1:], np.tile(old, 2)])
    if type(old) is int:
        return rng.choice([old - 1, old + 1, *EDGES])
    if type(old) in (list, tuple, bytes) and rng.random() < 0.5:
        return rng.choice([old[1:], old + old[:1], old[::-1]])
    return rng.choice([other for other in others if type(other) is type(old)] or LEAVES)


def mutants(values, count, seed=0):
    """Yield what `count` damaged trees decode to. Most are refused, which must be an Exception.

    Damage to the tree gets past the decoder and into `rebuild`, as damage to the bytes seldom does.
    """
    rng, trees = random.Random(seed), [take_apart(value) for value in values]
    others = [part for tree in trees for _, part in _places(tree)]
    for _ in range(count):
        tree = rng.choice(trees)
        for _ in range(rng.choice([1, 1, 2])):
            path, old = rng.choice(list(_places(tree)))
            tree = _replaced(tree, path, _damaged(rng, old, others)) if path else tree
        try:
            with warnings.catch_warnings(action="ignore"):
                value = put_together(tree)
        except (MemoryError, SystemError):
            raise
        except Exception:
            continue
        yield value
