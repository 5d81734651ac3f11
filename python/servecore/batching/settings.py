"""`Batching`, the options of a batched function."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from servecore.extras import require


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Batching:
    """Runs the missed rows of concurrent callers together, in batches of up to `max_size` rows.

    A batch starts when it is full, or when its oldest row has waited `max_wait` seconds. With
    `length`, a function of one row, rows of like length run together. A call raises `QueueFull` if
    it would make more than `max_queue` rows wait. `concurrency` batches may run at a time.
    `progress` shows a progress bar for a call that needs several batches.
    """

    max_size: int = 32
    max_wait: float = 0.002
    length: Callable[[Any], float] | None = None
    max_queue: int | None = None
    concurrency: int = 1
    progress: bool = False

    def __post_init__(self) -> None:
        counts = {"max_size": self.max_size, "concurrency": self.concurrency}
        if self.max_queue is not None:
            counts["max_queue"] = self.max_queue
        for name, count in counts.items():
            if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}")
        if not isinstance(self.max_wait, int | float) or not 0 <= self.max_wait < math.inf:
            raise ValueError(f"max_wait must be 0 seconds or more, not {self.max_wait!r}")
        if self.length is not None and not callable(self.length):
            raise TypeError(f"length must be a function of a row, such as len, not {self.length!r}")
        if self.progress:
            require("tqdm", extra="progress")
