"""Wrapped transformers pipelines, against their own answers."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
A, B, C = "I love [MASK].", "The [MASK] was long, dull and much too loud.", "[MASK] is fine."


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def sentiment(transformers):
    return transformers.pipeline("sentiment-analysis", SST2, device="cpu")


@pytest.fixture(scope="module")
def gpt2(transformers):
    return transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")


@pytest.fixture
def tiny(transformers, sentiment):
    """Makes a pipeline around a small model with random weights."""

    def tiny(task, head, **options):
        labels = {0: "contradiction", 1: "entailment"}
        config = transformers.DistilBertConfig(
            dim=8,
            hidden_dim=8,
            n_layers=1,
            n_heads=1,
            id2label=labels,
            initializer_range=1.0,
            label2id={name: number for number, name in labels.items()},
        )
        transformers.set_seed(0)
        model = getattr(transformers, f"DistilBert{head}")(config).eval()
        tokenizer = sentiment.tokenizer
        return transformers.pipeline(task, model, tokenizer=tokenizer, device="cpu", **options)

    return tiny


def check_batches(check, wrapped, *args, rows=(A, B, C), **options):
    a, b, c = rows
    assert check(wrapped.__call__, a, *args, **options) == (0, 1)
    assert check(wrapped.__call__, [a], *args, **options) == (1, 0)
    assert check(wrapped.__call__, [b, a], *args, **options) == (1, 1)
    assert check(wrapped.__call__, [c, a, c, b], *args, **options)[0] >= 2
    assert check(wrapped.__call__, c, *args, **options) == (1, 0)


def test_text_classification(cache, check, sentiment):
    wrapped = cache.wrap(sentiment)
    for options in ({}, {"top_k": None}, {"top_k": 1}, {"truncation": True, "max_length": 4}):
        check_batches(check, wrapped, **options)
    check_batches(check, wrapped, rows=[{"text": A, "text_pair": text} for text in (A, B, C)])
    assert check(wrapped.__call__, [A, B], batch_size=2) == check(wrapped.predict, [A, B]) == (2, 0)
    assert wrapped("I love it.")[0]["label"] == "POSITIVE"
    with pytest.raises(IndexError):
        sentiment([])
    with pytest.raises(IndexError):
        wrapped([])
    assert list(wrapped(text for text in [A])) == sentiment([A])


@pytest.mark.parametrize(
    ("task", "head", "args", "options"),
    [
        ("fill-mask", "ForMaskedLM", (), {"top_k": 2}),
        ("ner", "ForTokenClassification", (), {"aggregation_strategy": "simple"}),
        (
            "zero-shot-classification",
            "ForSequenceClassification",
            (["art", "war"],),
            {"multi_label": True},
        ),
        ("feature-extraction", "Model", (), {"return_tensors": True}),
    ],
)
def test_other_text_tasks(cache, check, tiny, task, head, args, options):
    wrapped = cache.wrap(tiny(task, head))
    check_batches(check, wrapped, *args)
    check_batches(check, wrapped, *args, **options)


def test_the_pipelines_own_settings_and_model_are_in_the_identity(cache, check, tiny):
    task = "text-classification", "ForSequenceClassification"
    check_batches(check, cache.wrap(tiny(*task)))
    assert check(cache.wrap(tiny(*task)).__call__, A) == (1, 0)
    pipeline = tiny(*task, top_k=None)
    wrapped = cache.wrap(pipeline)
    check_batches(check, wrapped)
    pipeline.model.config.id2label[0] = "no"
    assert check(wrapped.__call__, A) == (0, 1)
    pipeline.model = tiny(*task).model.double()
    assert check(wrapped.__call__, A) == (0, 1)


def test_images(cache, check, transformers, tmp_path):
    from PIL import Image

    config = transformers.ViTConfig(
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        image_size=16,
        initializer_range=1.0,
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    wrapped = cache.wrap(
        transformers.pipeline(
            "image-classification", model, image_processor=processor, device="cpu"
        )
    )
    pixels = np.random.default_rng(0).integers(0, 255, (3, 8, 8, 3), np.uint8)
    images = [Image.fromarray(each) for each in pixels]
    check_batches(check, wrapped, rows=images)
    images[0].save(path := str(tmp_path / "image.png"))
    assert check(wrapped.__call__, path) == (0, 0)


def test_padded_outputs_go_straight_through(cache, check, tiny):
    task = "feature-extraction", "Model"
    assert check(cache.wrap(tiny(*task)).__call__, [A, B], batch_size=2) == (0, 0)
    assert check(cache.wrap(tiny(*task, batch_size=2)).__call__, [A, B]) == (0, 0)


def test_dropout_goes_straight_through(cache, tiny):
    wrapped = cache.wrap(tiny("feature-extraction", "Model"))
    wrapped(A)
    wrapped.model.transformer.train()
    assert wrapped(B) != wrapped(B)
    assert len(cache) == 1


def test_an_unknown_pipeline_goes_straight_through(cache, check, sentiment):
    class Counting(type(sentiment)):
        def __call__(self, inputs):
            return [len(inputs)] * len(inputs)

    wrapped = cache.wrap(Counting(model=sentiment.model, tokenizer=sentiment.tokenizer))
    assert check(wrapped.__call__, [A, B]) == (0, 0)


def test_greedy_generation(cache, check, gpt2, monkeypatch):
    wrapped = cache.wrap(gpt2)
    greedy = {"do_sample": False, "max_new_tokens": 2}
    check_batches(check, wrapped, **greedy)
    assert check(wrapped.__call__, A, **greedy, return_full_text=False) == (0, 1)
    assert check(wrapped.__call__, A, **greedy, suppress_tokens=[13]) == (0, 0)
    monkeypatch.setattr(gpt2.tokenizer, "chat_template", "{{ messages[-1].content }}")
    chats = [[{"role": "user", "content": text}] for text in (A, B, C)]
    check_batches(check, wrapped, rows=chats, **greedy)


@pytest.mark.parametrize(
    ("call", "pipeline", "model", "samples"),
    [
        (None, None, None, True),
        (None, None, False, False),
        (None, None, True, True),
        (None, False, True, False),
        (None, True, False, True),
        (False, True, True, False),
        (True, False, False, True),
    ],
)
def test_sampling_goes_straight_through(cache, transformers, gpt2, call, pipeline, model, samples):
    def option(value):
        return {} if value is None else {"do_sample": value}

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    small = transformers.GPT2LMHeadModel(config).eval()
    small.generation_config.do_sample = model
    bare = transformers.pipeline(
        "text-generation", small, tokenizer=gpt2.tokenizer, device="cpu", **option(pipeline)
    )
    for each in (bare, cache.wrap(bare)):
        first, second = (each(A, max_new_tokens=8, **option(call)) for _ in range(2))
        assert (first != second) is samples
    assert len(cache) == (not samples)
