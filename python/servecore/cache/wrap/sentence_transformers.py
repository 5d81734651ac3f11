"""`SentenceTransformer` and `CrossEncoder`."""

import functools
import inspect
from operator import itemgetter
from typing import Any

import numpy as np

from servecore.cache.wrap.adapter import (
    Adapter,
    Args,
    Kwargs,
    Plan,
    Uncached,
    autocast_state,
    bind,
    derives_from,
)
from servecore.extras import package_of

_NOT_IN_KEY = {"batch_size", "show_progress_bar", "device", "pool", "chunk_size"}
_IN_KEY = {
    *("prompt", "prompt_name", "task", "convert_to_numpy", "convert_to_tensor"),
    *("normalize_embeddings", "truncate_dim", "precision", "output_value"),
    *("activation_fn", "apply_softmax"),
}
_ELEMENTWISE = {"Identity", "Sigmoid", "Tanh"}


@functools.cache
def _defaults(function: Any) -> Kwargs:
    """Return the parameters after `self` that may be given by position, with their defaults."""
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}


def _is_texts(value: Any) -> bool:
    return type(value) in (list, tuple) and all(isinstance(item, str) for item in value)


class _TextModel(Adapter):
    package = "sentence_transformers"

    def split(self, inputs: Any) -> tuple[list[Any], bool]:
        """Return the rows, and whether the caller passed a single one."""
        raise NotImplementedError

    def check(self, key: Kwargs) -> None:
        """Raise `Uncached` unless these options treat each row alone."""
        raise NotImplementedError

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        model = self.model
        if not self.is_original(method):
            raise Uncached(f"a subclass overrides {method}")
        defaults = _defaults(getattr(type(model), method))
        first, *rest = defaults
        if method == "encode" and "sentences" in kwargs:  # the older name of `inputs`
            first = "sentences"
        inputs, options = bind(args, kwargs, (first, *rest), ["task"])
        key = {
            name: value
            for name, value in options.items()
            if name not in _NOT_IN_KEY and value is not defaults.get(name)
        }
        if unknown := key.keys() - _IN_KEY:
            raise Uncached(f"the effect of {unknown.pop()}= is not known")
        device = model.device
        moves = options.get("device") is not None and str(options["device"]) != str(device)
        if moves or options.get("pool") is not None:
            raise Uncached("it runs on another device, or on a pool's copies of the model")
        if set(getattr(model, "modalities", ())) - {"text", "message"}:
            raise Uncached("the model may read a string as the name of an image or a sound")
        if type(inputs) is np.ndarray and inputs.dtype.kind in "UO" and inputs.ndim:
            inputs = inputs.tolist()
        rows, single = self.split(inputs)
        self.check(key)
        if model.training:
            model.eval()  # as the bare call does, which would otherwise change the identity
        run = functools.partial(getattr(model, method), **options)
        key["autocast"] = autocast_state(device)
        return Plan(rows, run, key, itemgetter(0)) if single else Plan(rows, run, key)


class SentenceTransformerAdapter(_TextModel):
    cached = ("encode",)
    delegating = ("encode_query", "encode_document")

    @staticmethod
    def accepts(model: Any) -> bool:
        return derives_from(model, "sentence_transformers", "SentenceTransformer")

    def split(self, inputs: Any) -> tuple[list[Any], bool]:
        if isinstance(inputs, str):
            return [inputs], True
        if _is_texts(inputs):
            return list(inputs), False
        raise Uncached("its input is not a string or a list of strings")

    def check(self, key: Kwargs) -> None:
        if key.get("precision") not in (None, "float32", "binary", "ubinary"):
            raise Uncached(f"precision={key['precision']!r} scales by the whole batch")
        kept = ("sentence_embedding", "token_embeddings")  # the second drops its padding
        if key.get("output_value", kept[0]) not in kept:
            raise Uncached("this output_value is padded to the batch's longest text")


class CrossEncoderAdapter(_TextModel):
    cached = ("predict",)
    delegating = ("rank",)

    @staticmethod
    def accepts(model: Any) -> bool:
        return derives_from(model, "sentence_transformers", "CrossEncoder")

    def split(self, inputs: Any) -> tuple[list[Any], bool]:
        if type(inputs) in (list, tuple):
            if all(map(_is_texts, inputs)):
                return [list(pair) for pair in inputs], False
            if _is_texts(inputs):
                return [list(inputs)], True
        raise Uncached("its input is not a pair of strings or a list of pairs")

    def check(self, key: Kwargs) -> None:
        activation = key.get("activation_fn", self.model.activation_fn)
        if activation is not None:
            cls = type(activation)
            if package_of(cls) != "torch" or cls.__name__ not in _ELEMENTWISE:
                raise Uncached("its activation_fn may look across rows")
            key["activation_fn"] = cls.__name__
