"""Copies examples/models, downloads its weights into the copy, and runs its ensemble."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import openai
import pytest
from serving import Server, as_inputs
from waiting import LONG_DEADLINE

import servecore as sc

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["The cat sat on the mat.", "Où est la gare ?", "", "A kitten lies on a rug.", "far " * 600]


def copy_models(folder):
    fetched = shutil.ignore_patterns("*.onnx", "*.json")
    return shutil.copytree(EXAMPLES / "models", folder / "models", ignore=fetched)


def fetch(models, **environment):
    command = [sys.executable, EXAMPLES / "fetch_models.py", models]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=LONG_DEADLINE
    )


def request(texts):
    return {"text": np.array(texts, object).reshape(-1, 1)}


def embed_alone(models, texts):
    """Compute reference vectors in float64, one text at a time, so that nothing is padded."""
    from tokenizers import Tokenizer  # `make test` imports this file without installing it

    tokenizer = Tokenizer.from_file(str(models / "tokenizer/1/tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    session = onnxruntime.InferenceSession(
        models / "minilm/1/model.onnx", providers=["CPUExecutionProvider"]
    )
    for text in texts:
        encoding = tokenizer.encode(text)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, inputs)[0][0].mean(axis=0, dtype=np.float64)
        yield mean / np.sqrt(mean @ mean)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = copy_models(tmp_path_factory.mktemp("example"))
    result = fetch(models)
    assert result.returncode == 0, result.stderr
    return models


@pytest.fixture(scope="module")
def repo(models):
    with sc.Cache("8MiB") as cache, sc.Repository(models, cache=cache) as repo:
        yield repo


def test_a_batch_gets_the_vectors_of_each_text_alone(repo, models):
    vectors = repo.infer("embed", request(TEXTS))["vector"]
    assert (vectors.shape, vectors.dtype) == ((len(TEXTS), 384), np.float32)
    np.testing.assert_allclose(vectors, list(embed_alone(models, TEXTS)), atol=1e-5)
    assert np.argmax(vectors[1:] @ vectors[0]) + 1 == TEXTS.index("A kitten lies on a rug.")


def test_a_repeat_is_a_hit_and_another_text_is_not(repo):
    first, again, other = (repo.infer("embed", request([text])) for text in ("one", "one", "two"))
    assert (first.cached, again.cached, other.cached) == (False, True, False)
    assert again["vector"].tobytes() == first["vector"].tobytes() != other["vector"].tobytes()


def test_tritons_client_sends_text_and_gets_vectors(models):
    with Server(models, "--cache-config=local,size=8MiB") as server:
        first, again = (server.client().infer("embed", as_inputs(request(TEXTS))) for _ in range(2))
    assert [one.get_response()["parameters"]["cached"] for one in (first, again)] == [False, True]
    expected = list(embed_alone(models, TEXTS))
    np.testing.assert_allclose(again.as_numpy("vector"), expected, atol=1e-5)


def test_openais_client_gets_vectors_and_a_repeated_text_runs_nothing(models):
    texts = [f"text number {n}" for n in range(260)]  # a batch holds 256
    with (
        Server(models, "--cache-config=local,size=8MiB") as server,
        openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none") as client,
    ):
        assert [model.id for model in client.models.list()] == ["embed"]
        first, again = (
            [each.embedding for each in client.embeddings.create(model="embed", input=sent).data]
            for sent in (texts, [TEXTS[0], *texts[::-1]])
        )
        assert server.metrics()["nv_inference_count", "minilm", "1"] == len(texts) + 1
    assert again[:0:-1] == first
    np.testing.assert_allclose(
        again[:2], list(embed_alone(models, [TEXTS[0], texts[-1]])), atol=1e-5
    )


def test_bytes_that_are_not_text_are_the_callers_mistake(repo):
    with pytest.raises(sc.InvalidRequest, match="not UTF-8"):
        repo.infer("embed", request([b"\xff"]))


def test_before_the_fetch_the_failure_names_the_script(tmp_path):
    with (
        sc.Repository(copy_models(tmp_path), control="explicit") as repo,
        pytest.raises(sc.ModelUnavailable, match=r"fetch_models\.py"),
    ):
        repo.load("tokenizer").result()


def test_unavailable_weights_are_a_one_line_error(tmp_path):
    result = fetch(copy_models(tmp_path), HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "none"))
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "cannot download" in line
