"""The tokenizers of the `tokenizers` and `transformers` packages."""

import json
from typing import Any

from servecore.cache.fingerprint.walk import Mode, Readers, Unreadable, Walk, combine

_STAGES = ("normalizer", "piece_normalizer", "pre_tokenizer", "post_processor", "decoder")
# transformers sets these on its backend in every call, from that call's arguments.
_PER_CALL = ("padding", "truncation", "encode_special_tokens")
# Where it was loaded from, and what it has warned about.
_SKIPPED = {"name_or_path", "init_kwargs", "files_loaded", "deprecation_warnings", "verbose"}


def _summary(backend: Any, settings: tuple[str, ...]) -> list[object]:
    """What can be seen without going through the vocabulary."""
    found: list[object] = [str(getattr(backend, name, None)) for name in settings]
    for name in _STAGES:
        stage = getattr(backend, name, None)
        found.append(None if stage is None else stage.__reduce_ex__(4)[1:3])
    if hasattr(backend, "get_vocab_size"):
        size = backend.get_vocab_size()
        found += size, backend.id_to_token(size // 2), backend.id_to_token(max(size - 1, 0))
    return found


def _read_backend(walk: Walk, backend: Any, settings: tuple[str, ...] = _PER_CALL) -> bytes:
    try:
        walk.snapshot.probe(_summary, backend, settings)
        described = json.loads(backend.to_str())
    except Exception as error:  # such as for a stage that is written in Python
        raise Unreadable(f"the tokenizer cannot be serialised ({error}).") from None
    for name in _PER_CALL:
        if name in settings:
            described.setdefault(name, getattr(backend, name, None))
        else:
            described.pop(name, None)
    return combine(json.dumps(described))


def _read_pretrained(walk: Walk, tokenizer: Any) -> bytes:
    attributes = walk.attributes(tokenizer, _SKIPPED)
    backend = b""
    if hasattr(attributes.get("_tokenizer"), "to_str"):
        backend = _read_backend(walk, attributes.pop("_tokenizer"), settings=())
        for name in ("_vocab", "_vocab_scores", "_merges"):  # the backend was built from these
            attributes.pop(name, None)
    kept = [(name, value) for name, value in attributes.items() if not name.endswith("_file")]
    return combine(backend, walk.named(kept, Mode.HELD))


def _read_added_token(walk: Walk, token: Any) -> bytes:
    names = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
    return walk.named([(name, getattr(token, name)) for name in names], Mode.COPY)


READERS: Readers = {
    "tokenizers.Tokenizer": _read_backend,
    "tokenizers.AddedToken": _read_added_token,
    "transformers.PreTrainedTokenizerBase": _read_pretrained,
    "sentencepiece.SentencePieceProcessor": lambda walk, model: combine(
        model.serialized_model_proto()
    ),
}
