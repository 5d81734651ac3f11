"""The coordinator's weights."""

import dataclasses
import functools
import os
from typing import Any, Self

from servecore.fl import trees
from servecore.fl.trees import Arrays, Build


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Its arrays never change, so they can be sent from where they lie, and are never lent out."""

    arrays: Arrays
    build: Build
    token: str = dataclasses.field(default_factory=lambda: os.urandom(16).hex())

    @classmethod
    def of(cls, weights: Any) -> Self:
        parts = trees.split(weights)
        try:
            return cls(trees.copies(trees.conform(parts.arrays, parts.arrays)), parts.build)
        except ValueError as error:
            raise ValueError(f"cannot start from these weights: {error}") from None

    @functools.cached_property
    def to_send(self) -> Any:
        return self.build(self.arrays)

    def copy(self) -> Any:
        return self.build(trees.copies(self.arrays))

    def successor(self, weights: Any) -> "Model":
        """Return a model with a copy of these weights, or raise ValueError if they do not fit."""
        arrays = trees.conform(trees.split(weights).arrays, self.arrays)
        return Model(trees.copies(arrays), self.build)
