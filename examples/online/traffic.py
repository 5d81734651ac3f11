"""Steady streams of requests, with a record of each answer and of the worker that gave it."""

import http.client
import json
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

QUERIES = [list(range(first, first + 4)) for first in range(0, 200, 4)]


@dataclass(frozen=True)
class Answer:
    worker: int
    ids: list[int]
    version: int
    scores: list[float]
    cached: bool


@dataclass(frozen=True)
class Failure:
    worker: int
    error: str


class Connection(http.client.HTTPConnection):
    """A persistent connection, so all its requests go to the worker that accepted it."""

    def __init__(self, address: str) -> None:
        super().__init__(address, timeout=60)
        self.worker: int = self.post("/v2/models/whoami/infer", inputs=[])["outputs"][0]["data"][0]

    def post(self, path: str, **body: Any) -> Any:
        self.request("POST", path, json.dumps(body).encode())
        response = self.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(response.status, response.read())
        return json.load(response)

    def score(self, ids: list[int]) -> Answer:
        tensor = {"name": "ids", "datatype": "INT64", "shape": [len(ids)], "data": ids}
        reply = self.post("/v2/models/ranker/infer", inputs=[tensor])
        version, scores = int(reply["model_version"]), reply["outputs"][0]["data"]
        return Answer(self.worker, ids, version, scores, reply["parameters"]["cached"])


class Traffic:
    def __init__(self, address: str) -> None:
        self.address = address
        self.answers: list[Answer] = []
        self.failures: list[Failure] = []
        self.workers: list[int] = []  # in the order in which they were found
        self._streams: list[Future[None]] = []
        self._threads, self._stopping = ThreadPoolExecutor(8), threading.Event()

    def add_worker(self) -> bool:
        """Connect once. If that reaches a new worker, start a stream to it and return True."""
        connection = Connection(self.address)
        if connection.worker in self.workers:
            connection.close()
            return False
        self.workers.append(connection.worker)
        self._streams.append(self._threads.submit(self._stream, connection))
        return True

    def close(self) -> None:
        self._stopping.set()
        for stream in self._streams:
            stream.result()

    def _stream(self, connection: Connection) -> None:
        with closing(connection):
            try:
                while not self._stopping.wait(0.005):
                    self.answers.append(connection.score(random.choice(QUERIES)))
                return
            except (OSError, http.client.HTTPException) as error:
                self.failures.append(Failure(connection.worker, repr(error)))
        self._stream(Connection(self.address))
