"""What a variable is declared to be, and where the parts of a dense one live."""

import dataclasses
import math
import zlib
from typing import Any, TypeAlias, get_args

from numpy.typing import NDArray

from servecore import _core
from servecore.errors import InvalidRequest
from servecore.ps.optimizers import Optimizer, method_of
from servecore.ps.schedules import Schedule
from servecore.ps.settings import integer, real, set_fields
from servecore.rpc.typed import record

Array: TypeAlias = NDArray[Any]

_SMALLEST_PIECE = 1 << 16  # elements, below which another message costs more than it saves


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
        """The weights, and each state that the optimizer keeps."""
        return 1 + _core.state_count(method_of(self.optimizer))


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
        """Return each holder's run of the flattened tensor, in the order of the runs."""
        size, first = math.prod(self.shape), name_hash(self.name)
        count = max(1, min(shards, size // _SMALLEST_PIECE))
        return {
            (first + i) % shards: slice(size * i // count, size * (i + 1) // count)
            for i in range(count)
        }

    def piece(self, shard: int, shards: int) -> slice:
        """Return one shard's run, which is empty if it holds none."""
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


def difference(held: Spec, given: Spec) -> str:
    """Say how two declarations differ, or return "" if they do not."""
    if type(held) is not type(given):
        return "it is a table" if isinstance(held, TableSpec) else "it is a dense tensor"
    pairs = ((name, value, getattr(given, name)) for name, value in vars(held).items())
    return ", and ".join(f"its {name} is {a}, not {b}" for name, a, b in pairs if a != b)


def can_hold(declared: Spec, saved: Spec) -> bool:
    """Whether saved values fit a declaration, whose rates and initial values may be others."""
    others: dict[str, Any] = {"optimizer": declared.optimizer}
    if isinstance(declared, TableSpec) and isinstance(saved, TableSpec):
        others |= {"seed": declared.seed, "scale": declared.scale}
    is_same_method = method_of(declared.optimizer) == method_of(saved.optimizer)
    return is_same_method and dataclasses.replace(saved, **others) == declared


def to_json(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    return {"type": type(value).__name__} | {k: to_json(v) for k, v in vars(value).items()}


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return _BY_NAME[value["type"]](**{k: from_json(v) for k, v in value.items() if k != "type"})
