"""Serves the model with Mosec, in one stage, with raw bytes in both directions.

BENCH_SETTINGS has the settings as JSON. Mosec reads its own flags from the command line.
"""

import json
import os
from typing import Any

import mosec  # type: ignore[import-not-found]

from bench.serving.batching.models import Instance


class Worker(mosec.Worker):  # type: ignore[misc]
    resp_mime_type = "application/octet-stream"

    def __init__(self) -> None:
        super().__init__()
        self._instance = Instance()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        if self.max_batch_size == 1:  # Mosec then passes a request in place of a list.
            return self._instance.run_raw([data])[0]
        return self._instance.run_raw(data)

    def serialize(self, data: bytes) -> bytes:
        return data


def main() -> None:
    settings = json.loads(os.environ["BENCH_SETTINGS"])
    server = mosec.Server()
    server.append_worker(Worker, num=settings["instances"], max_batch_size=settings["batch"])
    server.run()


if __name__ == "__main__":
    main()
