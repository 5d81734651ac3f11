"""The Open Inference Protocol over HTTP, with Triton's extensions."""

from servecore.extras import require

require("starlette", extra="serve")

from servecore.serve.http.app import create_app  # noqa: E402

__all__ = ["create_app"]
