"""LitServe with two batching workers. In examples/: python -m recipes.litserve_workers"""

import os
from typing import Any

import litserve

import servecore as sc
from minilm import MiniLM

cache = sc.Cache("32MiB", policy="learned", shared=os.getenv("CACHE_NAME", "litserve-recipe"))


class Embedder(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = MiniLM()

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    @cache.memoize_rows("texts", model="minilm", version=1)
    def predict(self, texts: list[str]) -> list[dict[str, Any]]:
        vectors = self.model.embed(texts).tolist()
        return [{"vector": vector, "computed_by": os.getpid()} for vector in vectors]

    def encode_response(self, output: dict[str, Any]) -> dict[str, Any]:
        return output | {"served_by": os.getpid()}


if __name__ == "__main__":
    api = Embedder(api_path="/embed", max_batch_size=8, batch_timeout=0.005)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=2)
    server.run(host="127.0.0.1", port=os.getenv("PORT", "8000"), generate_client_file=False)
