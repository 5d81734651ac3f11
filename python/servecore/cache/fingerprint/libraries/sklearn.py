"""The parts of scikit-learn's estimators that keep records of their own use."""

from typing import Any

from servecore.cache.fingerprint.walk import Mode, Readers, Unreadable, Walk

_TREE_STATE_LENGTH = 13
_QUERY_COUNTERS = slice(7, 11)


def _read_neighbor_tree(walk: Walk, tree: Any) -> bytes:
    state = list(tree.__getstate__())
    if len(state) != _TREE_STATE_LENGTH:
        raise Unreadable("this version of scikit-learn lays out its neighbour trees differently.")
    del state[_QUERY_COUNTERS]
    return walk.read(state, Mode.COPY)


READERS: Readers = {"sklearn.KDTree": _read_neighbor_tree, "sklearn.BallTree": _read_neighbor_tree}
