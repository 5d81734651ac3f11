"""Wrapped LangChain embeddings, against their own answers."""

import asyncio
import inspect
import ssl
from typing import Any

import httpx
import pydantic
import pytest

pytestmark = pytest.mark.slow


def serve(request):
    """An embedding service, reached through httpx's mock transport."""
    print(request.content.decode())
    traits = request.url.path, request.content, request.headers["key"]
    return httpx.Response(200, json=[float(len(trait)) for trait in traits])


def client(path="/"):
    transport = httpx.MockTransport(serve)
    transport.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unreadable, as a real one's is
    return httpx.Client(base_url=f"http://service.invalid{path}", transport=transport)


@pytest.fixture(scope="module")
def Remote():
    from langchain_core.embeddings import Embeddings

    class Remote(pydantic.BaseModel, Embeddings):
        model: str | None = "small"
        api_key: pydantic.SecretStr = pydantic.SecretStr("hunter2")
        client: Any = pydantic.Field(default_factory=client, exclude=True)
        _suffix: str = ""

        def embed_documents(self, texts):
            return [self._post(text) for text in texts]

        def embed_query(self, text):
            return self._post(f"query: {text}")

        def _post(self, text):
            headers = {"key": self.api_key.get_secret_value()}
            content = f"{self.model} {text}{self._suffix}"
            return self.client.post("", content=content, headers=headers).json()

    return Remote


def test_documents_and_queries_are_apart(cache, check, Remote):
    wrapped = cache.wrap(Remote())
    assert check(wrapped.embed_documents, ["a", "bb"]) == (0, 2)
    assert check(wrapped.embed_documents, texts=["ccc", "a", "bb", "a"]) == (3, 1)
    assert check(wrapped.embed_query, "a") == (0, 1)
    assert check(wrapped.embed_query, text="a") == (1, 0)
    assert check(wrapped.embed_documents, []) == (0, 0)


def test_fields_secrets_and_the_clients_address_are_in_the_identity(cache, check, Remote):
    model = Remote()
    query = cache.wrap(model).embed_query
    check(query, "a")
    assert check(cache.wrap(Remote()).embed_query, "a") == (1, 0)
    changes = {
        "model": "larger",
        "api_key": pydantic.SecretStr("another tenant"),
        "client": client("/v2/"),
        "_suffix": "!",
    }
    for name, value in changes.items():
        setattr(model, name, value)
        assert (check(query, "a"), check(query, "a")) == ((0, 1), (1, 0)), name


def test_a_client_that_alone_knows_the_model_needs_a_version(cache, check, Remote):
    with pytest.raises(TypeError, match="model= and version=") as refusal:
        cache.wrap(Remote(model=None))
    assert "hunter2" not in str(refusal.value)
    query = cache.wrap(Remote(model=None), model="service", version=1).embed_query
    assert (check(query, "a"), check(query, "a")) == ((0, 1), (1, 0))


def test_the_default_async_methods_share_the_entries(cache, Remote, capsys):
    wrapped = cache.wrap(Remote())
    documents, query = wrapped.embed_documents(["a"]), wrapped.embed_query("a")
    capsys.readouterr()
    assert asyncio.run(wrapped.aembed_documents(["b", "a"]))[1:] == documents
    assert asyncio.run(wrapped.aembed_query("a")) == query
    assert capsys.readouterr().out == "small b\n"


def test_native_async_methods(cache, Remote, capsys):
    class Async(Remote):
        async def aembed_documents(self, texts):
            await asyncio.sleep(0)
            return self.embed_documents(texts)

        async def aembed_query(self, text):
            return self.embed_query(text)

    async def main():
        queries = await asyncio.gather(wrapped.aembed_query("a"), wrapped.aembed_query("a"))
        batches = [await wrapped.aembed_documents(texts) for texts in (["a"], ["bb", "a"], [])]
        return queries, batches

    wrapped = cache.wrap(Async())
    assert inspect.iscoroutinefunction(wrapped.aembed_query)
    a, bb = [1, 7, 7], [1, 8, 7]
    assert asyncio.run(main()) == ([[1, 14, 7]] * 2, [[a], [bb, a], []])
    assert capsys.readouterr().out.splitlines() == ["small query: a", "small a", "small bb"]


def test_an_answer_from_during_a_change_is_not_stored(cache, Remote):
    class Async(Remote):
        async def aembed_query(self, text):
            await asyncio.sleep(0)
            return self.embed_query(text)

    async def main():
        running = asyncio.create_task(wrapped.aembed_query("a"))
        await asyncio.sleep(0)
        wrapped.model = "much larger"
        return await running, await cache.wrap(Async()).aembed_query("a")

    wrapped = cache.wrap(Async())
    assert asyncio.run(main()) == ([1, 20, 7], [1, 14, 7])


def test_in_a_vector_store_and_in_a_typed_field(cache):
    from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
    from langchain_core.vectorstores import InMemoryVectorStore

    class Retriever(pydantic.BaseModel, arbitrary_types_allowed=True):
        embeddings: Embeddings

    wrapped = cache.wrap(DeterministicFakeEmbedding(size=8))
    assert Retriever(embeddings=wrapped).embeddings is wrapped
    for _ in range(2):
        store = InMemoryVectorStore.from_texts(["cat", "rain", "train"], wrapped)
        assert store.similarity_search("rain", k=1)[0].page_content == "rain"
    assert (cache.stats().hits, cache.stats().misses) == (4, 4)


def test_sampling_and_batch_wise_embeddings_go_straight_through(cache, check, Remote):
    from langchain_core.embeddings import FakeEmbeddings

    class Quantised(Remote):
        encode_kwargs: dict

    wrapped = cache.wrap(FakeEmbeddings(size=4))
    assert wrapped.embed_query("a") != wrapped.embed_query("a")
    wrapped = cache.wrap(Quantised(encode_kwargs={"precision": "int8"}))
    assert check(wrapped.embed_documents, ["a"]) == (0, 0)
