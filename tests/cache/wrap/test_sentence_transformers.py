"""A wrapped SentenceTransformer and CrossEncoder, against their own answers."""

import copy
import pickle

import manual
import numpy as np
import pytest

import servecore as sc

pytestmark = pytest.mark.slow

A, B, C = "A cat sat.", "It rains all day, and all through the night as well.", "Où est la gare ?"


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


@pytest.fixture(scope="module")
def reranker():
    from sentence_transformers import CrossEncoder

    return CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")


def test_one_string_or_many(cache, check, minilm):
    encode = cache.wrap(minilm).encode
    assert check(encode, A) == (0, 1)
    assert check(encode, [B, A], batch_size=1, show_progress_bar=False) == (1, 1)
    assert check(encode, (C, A, C))[0] >= 1
    assert check(encode, inputs=np.array([C, B, A]), normalize_embeddings=False) == (3, 0)
    assert check(encode, [B], device="cpu") == check(encode, B) == (1, 0)
    assert check(encode, []) == check(encode, [], convert_to_tensor=True) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*sentences")
def test_the_older_name_of_the_first_argument(cache, check, minilm):
    encode = cache.wrap(minilm).encode
    assert (check(encode, sentences=[A, B]), check(encode, [B, A])) == ((0, 2), (2, 0))


def test_only_the_missing_texts_reach_the_model(cache, minilm, monkeypatch):
    encode, seen = cache.wrap(minilm).encode, []
    preprocess = type(minilm).preprocess

    def spy(self, inputs, **options):
        seen.append(sorted(inputs))
        return preprocess(self, inputs, **options)

    monkeypatch.setattr(type(minilm), "preprocess", spy)
    for texts in ([A, B, A], [C, B], [A, C]):
        encode(texts)
    assert seen == [[A, B], [C]]


def test_options_are_in_the_key(cache, check, minilm):
    encode = cache.wrap(minilm).encode
    for options in (
        {},
        {"prompt": "query: "},
        {"truncate_dim": 16},
        {"truncate_dim": 16, "normalize_embeddings": True},
        {"convert_to_tensor": True},
        {"convert_to_numpy": False},
        {"precision": "binary"},
        {"output_value": "token_embeddings"},
    ):
        assert check(encode, A, **options) == (0, 1)
        assert check(encode, [B, A], **options) == (1, 1)
        assert check(encode, B, **options) == (1, 0)


def test_batch_wise_and_unknown_calls_go_straight_through(cache, check, minilm):
    encode = cache.wrap(minilm).encode
    assert check(encode, [A, B, C], precision="int8") == (0, 0)
    assert check(encode, [A, B], output_value=None) == (0, 0)
    assert check(encode, [A], processing_kwargs={"text": {"max_length": 4}}) == (0, 0)
    with pytest.raises(ValueError, match="keyword arguments that this model does not use"):
        encode([A], colour="red")


def test_settings_and_weights_are_in_the_identity(cache, check, minilm):
    import torch

    model = copy.deepcopy(minilm)
    wrapped = cache.wrap(model)

    def is_new(name="encode"):
        method = getattr(wrapped, name)
        return (check(method, [B]), check(method, B)) == ((0, 1), (1, 0))

    assert is_new()
    wrapped.max_seq_length = 5
    assert is_new()
    model.prompts = {"query": "q: ", "document": "d: "}
    assert is_new("encode_query") and is_new("encode_document")
    model.prompts["query"] = "question: "
    assert is_new("encode_query") and is_new()
    model.default_prompt_name = "query"
    assert is_new()
    with wrapped.truncate_embeddings(8):
        assert is_new()
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    assert is_new()
    next(model.parameters()).data *= 3  # leaves no trace, so the manual says to wrap again
    wrapped = cache.wrap(wrapped)
    assert is_new()
    assert wrapped.train() is wrapped  # encode puts the model back in evaluation mode
    assert check(wrapped.encode, B) == (1, 0)
    with torch.autocast("cpu"):
        assert is_new()
    assert wrapped.to(torch.float64) is wrapped
    assert is_new()


def test_it_stands_in_for_the_model(cache, minilm):
    wrapped = cache.wrap(minilm)
    assert isinstance(wrapped, type(minilm)) and repr(wrapped) == repr(minilm)
    assert len(wrapped) == 3 and list(wrapped) == list(minilm) and wrapped[1] is minilm[1]
    assert wrapped.tokenizer is minilm.tokenizer
    vectors = wrapped.encode([A, B])
    assert wrapped.similarity(vectors, vectors)[0, 0] == pytest.approx(1)
    forward = wrapped(wrapped.preprocess([A]))["sentence_embedding"]
    np.testing.assert_allclose(forward.detach()[0], vectors[0], atol=1e-5)


def test_an_unpickled_model_shares_the_answers(name, minilm):
    with sc.Cache("1MiB", shared=name) as cache:
        wrapped = cache.wrap(minilm)
        wrapped.encode(A)
        pickle.loads(pickle.dumps(wrapped)).encode(A)
        assert cache.stats().hits == 1


def test_a_subclass_with_its_own_encode_goes_straight_through(cache, check, minilm):
    class Centring(type(minilm)):
        def encode(self, inputs):
            vectors = super().encode(inputs)
            return vectors - vectors.mean(axis=0)

    assert check(cache.wrap(Centring(modules=list(minilm))).encode, [A, B]) == (0, 0)


def test_pairs(cache, check, reranker):
    import torch

    predict = cache.wrap(reranker).predict
    for options in ({}, {"convert_to_tensor": True}, {"activation_fn": torch.nn.Sigmoid()}):
        assert check(predict, (A, B), **options) == (0, 1)
        assert check(predict, [(B, A), [A, B]], **options) == (1, 1)
        assert check(predict, np.array([[A, B], [B, A], [A, B]]), **options) == (3, 0)
    assert check(predict, []) == (0, 0)
    assert check(predict, [(A, B), (A, C)], activation_fn=torch.nn.Softmax(dim=0)) == (0, 0)


def test_rank_uses_the_cached_scores_of_pairs(cache, check, reranker):
    rank = cache.wrap(reranker).rank
    assert check(rank, "Is it wet?", [A, B]) == (0, 2)
    assert check(rank, "Is it wet?", [C, B, A], return_documents=True) == (2, 1)
    assert check(rank, query="Is it wet?", documents=[A, C, B], top_k=1) == (3, 0)
    assert check(rank, "Who sat?", [B, A]) == (0, 2)
    assert check(rank, "Who sat?", []) == (0, 0)


@pytest.mark.parametrize("block", manual.needing("sentence_transformers"), ids=str)
def test_the_manuals_snippet_prints_what_it_says(block):
    manual.run_page(block.page, str(block.line))


def test_concurrent_callers_are_batched(cache, threads, alike, minilm):
    model = cache.wrap(minilm, batch=sc.Batching(max_size=2, length=len))
    calls = [A, [B, C, A], [C], "One more."]
    alike(threads.map(model.encode, calls), list(map(minilm.encode, calls)))
