"""transformers' inputs, outputs and generation settings as values."""

import copy
import dataclasses
import json
import sys

import numpy as np
import pytest
from codec_checks import colliding, mutants, put_together, take_apart

import servecore as sc
from servecore import _core

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.fixture(scope="module")
def tokenizer(hf):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "##s"]
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


@pytest.fixture(scope="module")
def ids():
    import torch

    return torch.tensor([[1, 2, 3]])


@pytest.fixture(scope="module")
def models(hf):
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    sliding = {"sliding_window": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    t5 = hf.T5Config(**SMALL, d_kv=4, d_ff=8, num_decoder_layers=1)
    return {
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, **tokens)).eval(),
        "mistral": hf.MistralForCausalLM(hf.MistralConfig(**SMALL, **sliding)).eval(),
        "t5": hf.T5ForConditionalGeneration(t5).eval(),
    }


@pytest.fixture(scope="module")
def values(hf, tokenizer, ids):
    from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, MaskedLMOutput

    annotated = CausalLMOutput(logits=ids)
    annotated.tenant = "a"
    return {
        "encoding": tokenizer(["a cats"]),
        "other offsets": tokenizer(["a  cats"]),
        "no offsets": hf.BatchEncoding(dict(tokenizer(["a cats"]))),
        "tensors": tokenizer(["a cats"], return_tensors="pt"),
        "pair": tokenizer(["a"], ["cats"]),
        "truncated": tokenizer("a a a cat", truncation=True, max_length=4),
        "feature": hf.BatchFeature(dict(tokenizer(["a cats"]))),
        "pixels": hf.BatchFeature({"pixel_values": np.zeros((1, 2, 2), "f4")}),
        "output": CausalLMOutput(logits=ids),
        "other field": CausalLMOutput(loss=ids),
        "other class": MaskedLMOutput(logits=ids),
        "annotated": annotated,
        "nested": BaseModelOutput(ids, hidden_states=(ids, ids)),
        "config": hf.GenerationConfig(max_new_tokens=2),
        "longer": hf.GenerationConfig(max_new_tokens=3),
        "custom setting": hf.GenerationConfig(max_new_tokens=2, tenant="a"),
        "two settings": hf.GenerationConfig(tenant="a", region="b"),
        "settings in another order": hf.GenerationConfig(region="b", tenant="a"),
        "watermark": hf.GenerationConfig(watermarking_config=hf.WatermarkingConfig()),
    }


def state(value):
    """Everything that an object holds, as a plain tree."""
    if type(value).__name__ == "Encoding":
        return json.dumps(json.loads(value.__getstate__()), sort_keys=True)
    if type(value).__name__ == "device":
        return repr(value)
    if isinstance(value, list | tuple):
        return type(value)(map(state, value))
    if not type(value).__module__.startswith("transformers."):
        return value
    items = list(value.items()) if isinstance(value, dict) else []
    return type(value), state(items), state(list(vars(value).items()))


def test_values_that_differ_have_different_keys(cache, values):
    assert values["encoding"] == values["other offsets"]
    assert colliding(cache, values) == []


def test_hits_equal_the_originals(round_trip, assert_same, values):
    for value in values.values():
        assert_same(state(round_trip(value)), state(value))
    hit = round_trip(values["other offsets"])
    assert (hit.word_ids(), hit.token_to_chars(2)) == ([None, 0, 1, 1, None], (3, 6))
    hit = round_trip(values["output"])
    assert hit.logits is hit["logits"] is hit[0]


def test_pair_of_texts_always_has_one_key(cache, tokenizer):
    assert len({cache.key(tokenizer("a", "cat"), model="m") for _ in range(30)}) == 1


def test_users_subclass_of_model_output(hf, round_trip, assert_same, ids):
    @dataclasses.dataclass
    class Scores(hf.utils.ModelOutput):
        loss: object = None
        scores: object = None

    assert_same(state(round_trip(Scores(scores=ids))), state(Scores(scores=ids)))


def test_registering_one_of_the_librarys_classes_overrides_its_codec(round_trip, assert_same, ids):
    from transformers.modeling_outputs import SemanticSegmenterOutput

    output = sc.register_node(SemanticSegmenterOutput)(logits=ids)
    assert take_apart(output).name.endswith(b".SemanticSegmenterOutput()")
    assert_same(state(round_trip(output)), state(output))


@pytest.mark.parametrize("name", ["gpt2", "mistral", "t5"])
def test_decoding_goes_on_from_a_hits_key_value_cache(round_trip, assert_same, models, ids, name):
    def run(new, **options):
        inputs = (
            {"input_ids": ids, "decoder_input_ids": new} if name == "t5" else {"input_ids": new}
        )
        return models[name](**inputs, **options)

    output = run(ids)
    hit = round_trip(output)
    assert_same(state(hit), state(output))
    assert hit.past_key_values.get_seq_length() == 3
    assert_same(*(run(ids[:, :1], cache=start.cache).logits for start in (hit, output)))


def test_other_caches_are_refused_with_advice_that_works(hf, round_trip, assert_same, models, ids):
    model = models["gpt2"]
    with pytest.raises(TypeError, match=r"StaticCache .* Pass use_cache=False"):
        round_trip(model(ids, cache=hf.StaticCache(model.config, max_cache_len=4)))
    output = model(ids, use_cache=False)
    assert_same(state(round_trip(output)), state(output))


def test_loaded_config_has_one_key_in_every_process(hf, round_trip, tmp_path):
    hf.GenerationConfig(max_new_tokens=2).save_pretrained(tmp_path)
    config = hf.GenerationConfig.from_pretrained(tmp_path)
    assert hash(config).to_bytes(8, "little", signed=True) not in _core.encode(config)
    assert vars(round_trip(config)) == vars(config)


def test_hostile_children_are_rejected(values):
    tree = take_apart(values["encoding"])
    for module, name in ("os", "PathLike"), ("transformers", "BloomModel"):
        before = set(sys.modules)
        with pytest.raises(LookupError):
            put_together(tree._replace(children=(module, name, *tree.children[2:])))
        assert set(sys.modules) == before
    damaged = copy.deepcopy(tree)
    encodings = damaged.children[-2]["_encodings"]
    encodings[0] = encodings[0].replace(b'"ids":[', b'"ids":[1,')
    with pytest.raises(ValueError, match="lengths differ"):
        put_together(damaged)


def test_damaged_values_are_refused_or_readable(values, models, ids):
    accepted = list(mutants([*values.values(), models["gpt2"](ids)], 2000))
    assert 0 < len(accepted) < 2000
    for value in accepted:
        for encoding in getattr(value, "__dict__", {}).get("_encodings") or []:
            assert len(encoding.offsets) == len(encoding.word_ids) == len(encoding.ids)
