"""Fingerprints of real estimators, tokenizers and models."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

import servecore as sc

X = np.random.default_rng(0).normal(size=(60, 4))
Y, OTHER_Y = (X[:, 0] > 0).astype(int), (X[:, 1] > 0).astype(int)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FEW = {"n_estimators": 3, "random_state": 0}
ESTIMATORS = {
    "sklearn.linear_model.LogisticRegression": {},
    "sklearn.linear_model.SGDClassifier": {"random_state": 0},
    "sklearn.ensemble.RandomForestClassifier": FEW,
    "sklearn.ensemble.GradientBoostingClassifier": FEW,
    "sklearn.ensemble.HistGradientBoostingClassifier": {"max_iter": 3, "random_state": 0},
    "sklearn.neighbors.KNeighborsClassifier": {},
    "sklearn.naive_bayes.GaussianNB": {},
    "sklearn.svm.SVC": {"random_state": 0},
    "xgboost.XGBClassifier": FEW | {"n_jobs": 1},
    "lightgbm.LGBMClassifier": FEW | {"n_jobs": 1, "verbose": -1},
}
QUICK = "sklearn.linear_model.LogisticRegression"


def fitted(name, y=Y):
    module, _, cls = name.rpartition(".")
    return getattr(importlib.import_module(module), cls)(**ESTIMATORS[name]).fit(X, y)


def check_follows(dependency, function, *changes):
    """A repeated call hits, and the call after each change gets the new answer."""
    memoized = sc.Cache("4MiB").memoize(depends_on=[dependency])(function)
    old = memoized()
    assert memoized() == old
    assert memoized.cache_info().hits == 1
    for change in changes:
        change()
        new = memoized()
        assert new == function() != old
        old = new


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == QUICK else pytest.mark.slow) for n in ESTIMATORS]
)
def test_a_refit_is_seen(name):
    model = fitted(name)
    assert sc.fingerprint(model) == sc.fingerprint(fitted(name))
    check_follows(model, lambda: model.predict(X).tolist(), lambda: model.fit(X, OTHER_Y))


@pytest.mark.slow
def test_a_partial_fit_of_large_weights_is_seen():
    from sklearn.linear_model import SGDRegressor

    wide = np.tile(X, 5000)
    model = SGDRegressor(eta0=1e-6).partial_fit(wide, Y)
    check_follows(model, lambda: model.predict(wide).tolist(), lambda: model.partial_fit(wide, Y))


@pytest.mark.slow
def test_a_refit_of_one_step_of_a_pipeline_is_seen():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = ["a good film", "a bad film"]
    model = make_pipeline(TfidfVectorizer(stop_words="english"), LogisticRegression())
    model.fit(texts, [1, 0])
    check_follows(
        model,
        lambda: model.predict_proba(texts).tolist(),
        lambda: model[-1].fit(model[0].transform(texts), [0, 1]),
    )


@pytest.mark.slow
def test_changes_to_a_booster_are_seen():
    import xgboost

    model, other = fitted("xgboost.XGBClassifier"), fitted("xgboost.XGBClassifier", OTHER_Y)
    booster, data = model.get_booster(), xgboost.DMatrix(X, Y, nthread=1)
    saved, others = booster.save_raw(), other.get_booster().save_raw()
    check_follows(
        booster,
        lambda: booster.inplace_predict(X).tolist(),
        lambda: booster.load_model(others),
        lambda: booster.update(data, 3),
    )
    check_follows(
        model,
        lambda: model.predict_proba(X).tolist(),
        lambda: model.load_model(saved),
        lambda: model.load_model(others),
    )


@pytest.mark.slow
def test_changes_to_a_tokenizer_are_seen():
    from tokenizers import Tokenizer, normalizers
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(MINILM), "Hello servecore users"
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    check_follows(
        tokenizer,
        lambda: tokenizer(text, padding="max_length", max_length=12).input_ids,
        lambda: tokenizer.add_tokens(["servecore"]),
        lambda: setattr(tokenizer, "padding_side", "left"),
        lambda: setattr(tokenizer, "pad_token", "[MASK]"),
    )
    check_follows(
        backend,
        lambda: backend.encode(text).ids,
        lambda: backend.add_tokens(["servecore"]),
        lambda: setattr(backend, "normalizer", normalizers.NFC()),
        lambda: backend.enable_truncation(3),
    )


@pytest.mark.slow
def test_generation_follows_its_config_and_weights():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.generation_config.update(max_new_tokens=2, pad_token_id=0)
    check_follows(
        model,
        lambda: model.generate(torch.tensor([[464, 3290]])).tolist(),
        lambda: model.generation_config.update(max_new_tokens=3),
        lambda: torch.nn.init.zeros_(model.transformer.ln_f.weight),
    )


@pytest.mark.slow
def test_an_onnx_session_is_refused(tmp_path):
    import onnx.parser
    import onnxruntime

    graph = '<ir_version: 9, opset_import: ["": 17]> g (float x) => (float y) { y = Neg(x) }'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(graph).SerializeToString())
    with pytest.raises(TypeError, match=r"out of reach.*sc.fingerprint\(Path"):
        sc.fingerprint(session)


def print_fingerprints(*, after_use):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(MINILM, device="cpu")
    estimators = [fitted(name) for name in ESTIMATORS]
    if after_use:
        encoder.encode(["a text"])
        for each in estimators:
            each.predict(X)
    for each in (encoder, encoder.tokenizer, *estimators):
        print(type(each).__name__, sc.fingerprint(each))


@pytest.mark.slow
def test_fingerprints_are_equal_across_processes_and_unchanged_by_use():
    def run(seed):
        call = f"runpy.run_path({__file__!r})['print_fingerprints'](after_use={seed == 1})"
        command = [sys.executable, "-c", f"import runpy; {call}"]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output(command, env=env, text=True, timeout=600).splitlines()

    first = run(1)
    assert len(first) == len(ESTIMATORS) + 2
    assert first == run(2)
