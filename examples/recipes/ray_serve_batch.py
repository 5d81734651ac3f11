"""Ray Serve with two batching replicas. In examples/: python -m recipes.ray_serve_batch"""

import asyncio
import os
from typing import Any

import ray.serve as serve
from starlette.requests import Request

import servecore as sc
from local_ray import local_ray
from minilm import MiniLM

cache = sc.Cache("32MiB", policy="learned", shared=os.getenv("CACHE_NAME", "ray-recipe"))


@serve.deployment(num_replicas=2, max_ongoing_requests=16)
class Embedder:
    def __init__(self) -> None:
        self.model = MiniLM()

    @serve.batch(max_batch_size=8, batch_wait_timeout_s=0.005)
    @cache.memoize_rows("texts", model="minilm", version=1)
    async def embed(self, texts: list[str]) -> list[dict[str, Any]]:
        vectors = await asyncio.to_thread(self.model.embed, texts)
        return [{"vector": vector, "computed_by": os.getpid()} for vector in vectors.tolist()]

    async def __call__(self, request: Request) -> Any:
        return await self.embed((await request.json())["text"]) | {"served_by": os.getpid()}


if __name__ == "__main__":
    with local_ray(cpus=2):
        serve.start(http_options={"host": "127.0.0.1", "port": int(os.getenv("PORT", "8000"))})
        serve.run(Embedder.bind(), route_prefix="/embed", blocking=True)  # type: ignore[attr-defined]
