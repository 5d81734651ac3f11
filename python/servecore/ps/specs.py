"""The declarations of variables, and how a dense tensor is divided among the shards.

The names of the spec, optimizer and schedule classes and of their fields are stored in checkpoints.
They are also sent on the wire, along with their modules' names, so none of them may change.
"""

import dataclasses
import math
import zlib
from typing import Any, TypeAlias, get_args

from numpy.typing import NDArray

from servecore import _core
from servecore.errors import InvalidRequest
from servecore.ps.optimizers import Optimizer, optimizer_kind
from servecore.ps.schedules import Schedule
from servecore.ps.settings import integer, real, set_fields
from servecore.rpc.typed import record

Array: TypeAlias = NDArray[Any]

_MIN_PIECE_SIZE = 1 << 16  # In elements. A smaller piece is not worth a message of its own.


@record
class _Spec:
    name: str
    optimizer: Optimizer

    def __post_init__(self) -> None:
        check_name(self.name)
        if not isinstance(self.optimizer, Optimizer):
            raise InvalidRequest(
                f"the optimizer of {self.name!r} must be a ps.SGD, ps.Adagrad or ps.Adam, "
                f"not {type(self.optimizer).__name__}"
            )

    @property
    def parts(self) -> int:
        """The number of arrays stored: the weights (part 0), then each optimizer state."""
        return 1 + _core.state_count(optimizer_kind(self.optimizer))


@record
class DenseSpec(_Spec):
    shape: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(
            self, shape=tuple(integer("an extent", extent, lowest=0) for extent in self.shape)
        )
        if self.dtype not in ("float32", "float64"):
            raise InvalidRequest(f"{self.name!r} must be float32 or float64, not {self.dtype}")

    def pieces(self, shards: int) -> dict[int, slice]:
        """Map each shard that holds a piece of the flattened tensor to its slice, in slice order.

        The name picks the first shard, which spreads small tensors over all the shards.
        """
        size, first = math.prod(self.shape), name_hash(self.name)
        count = max(1, min(shards, size // _MIN_PIECE_SIZE))
        return {
            (first + i) % shards: slice(size * i // count, size * (i + 1) // count)
            for i in range(count)
        }

    def piece(self, shard: int, shards: int) -> slice:
        """Return one shard's slice of the flattened tensor. It is empty if the shard holds none."""
        return self.pieces(shards).get(shard, slice(0, 0))


@record
class TableSpec(_Spec):
    dim: int
    seed: int
    scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, dim=integer("dim", self.dim, highest=1 << 20))
        set_fields(
            self,
            seed=integer("seed", self.seed, lowest=0),
            scale=real("scale", self.scale, below=1e38),
        )


Spec: TypeAlias = DenseSpec | TableSpec

_BY_NAME = {cls.__name__: cls for union in (Spec, Optimizer, Schedule) for cls in get_args(union)}


def check_name(name: object) -> None:
    if type(name) is not str or not 0 < len(name) <= 1024 or not name.isprintable():
        raise InvalidRequest(f"a name is 1 to 1,024 printable characters, not {name!r:.200}")


def name_hash(name: str) -> int:
    return zlib.crc32(name.encode())


def difference(existing: Spec, given: Spec) -> str:
    """Describe how two declarations differ, or return "" if they are the same."""
    if type(existing) is not type(given):
        return "it is a table" if isinstance(existing, TableSpec) else "it is a dense tensor"
    pairs = ((name, value, getattr(given, name)) for name, value in vars(existing).items())
    return ", and ".join(f"its {name} is {a}, not {b}" for name, a, b in pairs if a != b)


def is_compatible(declared: Spec, saved: Spec) -> bool:
    """Tell whether a checkpoint's variable can be restored into a declared one.

    The optimizer's hyperparameters, and a table's seed and scale, are allowed to differ.
    """
    allowed_changes: dict[str, Any] = {"optimizer": declared.optimizer}
    if isinstance(declared, TableSpec) and isinstance(saved, TableSpec):
        allowed_changes |= {"seed": declared.seed, "scale": declared.scale}
    is_same_kind = optimizer_kind(declared.optimizer) == optimizer_kind(saved.optimizer)
    return is_same_kind and dataclasses.replace(saved, **allowed_changes) == declared


def to_json(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {"type": type(value).__name__} | {k: to_json(v) for k, v in vars(value).items()}


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _BY_NAME[value["type"]](**{k: from_json(v) for k, v in value.items() if k != "type"})
