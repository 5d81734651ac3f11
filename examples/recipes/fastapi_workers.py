"""FastAPI under two uvicorn workers. In examples/: python -m recipes.fastapi_workers"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import Body, FastAPI

import servecore as sc
from minilm import MiniLM

cache = sc.Cache("32MiB", policy="learned", shared=os.getenv("CACHE_NAME", "fastapi-recipe"))


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.model = MiniLM()
    yield


app = FastAPI(lifespan=lifespan)


@cache.memoize(model="minilm", version=1)
def embed(text: str) -> dict[str, Any]:
    return {"vector": app.state.model.embed([text])[0].tolist(), "computed_by": os.getpid()}


@app.post("/embed")
def answer(text: str = Body(embed=True)) -> dict[str, Any]:
    return embed(text) | {"served_by": os.getpid()}


if __name__ == "__main__":
    port = int(os.getenv("PORT", "8000"))
    uvicorn.run("recipes.fastapi_workers:app", host="127.0.0.1", port=port, workers=2)
