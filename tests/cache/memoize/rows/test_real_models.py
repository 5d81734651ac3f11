"""`memoize_rows` around real tokenizers, models and estimators."""

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow

TEXTS = ["a cat", "the dog sat on the mat", "birds", "a cat"]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(TEXTS).split()})]
    return BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def test_batch_encoding_hits_at_any_padding_and_gives_the_models_output(cache, tokenizer):
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    model.eval().requires_grad_(False)
    given = []

    @cache.memoize_rows("batch", mask="attention_mask")
    def classify(batch):
        given.append(len(batch.input_ids))
        return model(**batch)

    for texts in (TEXTS[:1], TEXTS, TEXTS[2:]):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        result, expected = classify(batch), model(**batch)
        assert type(result) is type(expected)
        torch.testing.assert_close(result.logits, expected.logits)
        assert result["logits"] is result.logits
    assert given == [1, 2]


@pytest.mark.parametrize(
    "options", [{}, {"padding": True}, {"padding": True, "return_tensors": "np"}]
)
@pytest.mark.parametrize("mask", [None, "attention_mask"])
def test_batch_encoding_is_split_and_rebuilt(cache, tokenizer, options, mask):
    same = cache.memoize_rows("batch", mask=mask)(lambda batch: batch)
    for texts in (TEXTS[:1], TEXTS[:2], TEXTS[::-1], TEXTS[2:]):
        batch = tokenizer(texts, **options)
        result = same(batch)
        assert type(result) is type(batch)
        np.testing.assert_equal(dict(result), dict(batch))
    assert same.cache_info().hits >= 3


def test_encoding_of_one_text_is_refused(cache, tokenizer):
    with pytest.raises(TypeError, match="Give the tokenizer a list"):
        cache.memoize_rows("batch")(lambda batch: batch)(tokenizer("a cat"))


def test_xgboost_on_a_frame_with_categories(cache):
    from xgboost import XGBClassifier

    rng = np.random.default_rng(0)
    plans = pd.Categorical(rng.choice(["free", "paid", None], 200))
    frame = pd.DataFrame({"age": rng.normal(size=200), "plan": plans})
    model = XGBClassifier(n_estimators=5, n_jobs=1, enable_categorical=True)
    model.fit(frame, (frame["age"] > 0) ^ (plans == "paid"))
    predict = cache.memoize_rows("X")(model.predict_proba)
    for rows in (frame[:120], frame[::-1]):
        np.testing.assert_array_equal(predict(rows), model.predict_proba(rows), strict=True)
    assert predict.cache_info().hits == 120


def test_scikit_learn_with_sparse_and_pandas_outputs(cache):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import StandardScaler

    vectorizer = TfidfVectorizer().fit(TEXTS)
    vectorize = cache.memoize_rows("raw_documents")(vectorizer.transform)
    frame = pd.DataFrame({"x": [1.0, 2.0, 4.0], "y": [3, 1, 2]}, index=list("abc"))
    scaler = StandardScaler().set_output(transform="pandas").fit(frame)
    scale = cache.memoize_rows("X")(scaler.transform)
    for rows in (slice(1), slice(None, None, -1)):
        assert (vectorize(TEXTS[rows]) != vectorizer.transform(TEXTS[rows])).nnz == 0
        pd.testing.assert_frame_equal(scale(frame[rows]), scaler.transform(frame[rows]))
    assert scale.cache_info().hits == 1
