"""LangChain's `Embeddings`."""

from operator import itemgetter
from typing import Any

from servecore.cache.fingerprint.reader import fingerprint
from servecore.cache.wrap.adapter import Adapter, Args, Kwargs, Plan, Uncached, bind, derives_from
from servecore.extras import package_of

_MODEL_NAMES = ("model", "model_name", "model_id", "deployment")
# Their clients may be readable at first, but come to hold cookies and connections.
_HTTP_LIBRARIES = {"aiohttp", "httpx", "requests", "urllib3"}


class EmbeddingsAdapter(Adapter):
    cached = ("embed_documents", "embed_query", "aembed_documents", "aembed_query")
    delegating = ("aembed_documents", "aembed_query")  # by default, the others in a thread
    package = "langchain_core"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._clients: dict[str, tuple[object, bool]] = {}  # each one, and whether it is opaque

    @staticmethod
    def accepts(model: Any) -> bool:
        return derives_from(model, "langchain_core", "Embeddings")

    def contents(self) -> Kwargs:
        """Return its attributes. An API client that cannot be read stands for its address.

        That is enough only if another attribute says which model the client is asked for.
        """
        model = self.model
        state = object.__getstate__(model) or {}
        attributes = (state[0] or {}) | state[1] if type(state) is tuple else dict(state)  # type: ignore[call-overload]
        attributes.pop("__pydantic_fields_set__", None)
        for name in ("__pydantic_private__", "__pydantic_extra__"):
            attributes |= attributes.pop(name, None) or {}
        if any(type(getattr(model, name, None)) is str for name in _MODEL_NAMES):
            for name, value in attributes.items():
                if name.endswith(("client", "session")) and self._is_opaque(name, value):
                    attributes[name] = _describe_client(value)
        return attributes  # type: ignore[no-any-return]

    def _is_opaque(self, name: str, client: object) -> bool:
        if package_of(type(client)) in _HTTP_LIBRARIES:
            return True
        if name not in self._clients or self._clients[name][0] is not client:
            try:
                if not derives_from(client, "torch", "Module"):  # weights are never left out
                    fingerprint(client)
                self._clients[name] = client, False
            except TypeError:
                self._clients[name] = client, True
        return self._clients[name][1]

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        if derives_from(self.model, self.package, "FakeEmbeddings"):
            raise Uncached("it samples")
        for name in ("encode_kwargs", "query_encode_kwargs"):  # passed to sentence-transformers
            if (getattr(self.model, name, None) or {}).get("precision") in ("int8", "uint8"):
                raise Uncached(f"the precision in {name} scales by the whole batch")
        function = getattr(self.model, method)
        if method.endswith("documents"):
            texts, _ = bind(args, kwargs, ("texts",))
            if type(texts) is not list:
                raise Uncached("its input is not a list")
            return Plan(texts, function, {})

        async def run_async(rows: list[str]) -> list[Any]:
            return [await function(text) for text in rows]

        def run(rows: list[str]) -> list[Any]:
            return [function(text) for text in rows]

        text, _ = bind(args, kwargs, ("text",))
        return Plan([text], run if method == "embed_query" else run_async, {}, itemgetter(0))


def _describe_client(client: Any) -> str:
    """Return its class and its base URL, which OpenAI's and Ollama's keep in an inner client."""
    inner = getattr(client, "_client", None)
    url = getattr(client, "base_url", None) or getattr(inner, "base_url", None)
    return f"{type(client).__module__}.{type(client).__qualname__} {url}"
