"""Serves the model with LitServe, on uvloop and httptools, with raw bytes in both directions.

BENCH_SETTINGS has the settings as JSON. The arguments are the host and the port.
"""

import json
import os
import sys
from typing import Annotated, Any

import litserve
from fastapi import Body, Response

from bench.serving.batching.models import Instance


class API(litserve.LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self._instance = Instance()

    async def authorize(self) -> None:
        """Replaces a default that is not async, and so sends every request through a thread."""

    def decode_request(self, request: Annotated[bytes, Body()]) -> bytes:
        return request

    def predict(self, x: Any) -> Any:
        if self.max_batch_size == 1:  # LitServe then passes a request in place of a list.
            return self._instance.run_raw([x])[0]
        return self._instance.run_raw(x)

    def encode_response(self, output: bytes) -> Response:
        return Response(output)


def main() -> None:
    settings = json.loads(os.environ["BENCH_SETTINGS"])
    server = litserve.LitServer(
        API(max_batch_size=settings["batch"], batch_timeout=settings["wait_ms"] / 1000),
        accelerator="cpu",
        workers_per_device=settings["instances"],
        timeout=False,
        fast_queue=True,  # Version 0.2.19 ignores this, and hangs if its ZeroMQ queue is forced on.
    )
    server.app.user_middleware.clear()  # It holds only gzip, which no client asks for.
    server.run(
        *sys.argv[1:],
        num_api_servers=settings.get("api_servers", 1),
        generate_client_file=False,
        log_level="error",
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        loop="uvloop",
        http="httptools",
    )


if __name__ == "__main__":
    main()
