"""transformers' pipelines."""

from typing import Any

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

_TOKENIZING = {"truncation", "max_length", "padding", "add_special_tokens"}
_GENERATING = {
    *("do_sample", "max_new_tokens", "min_new_tokens", "min_length", "num_beams"),
    *("num_return_sequences", "repetition_penalty", "length_penalty", "no_repeat_ngram_size"),
    *("early_stopping", "eos_token_id", "pad_token_id", "bad_words_ids", "use_cache"),
    *("temperature", "top_k", "top_p", "stop_sequence", "prefix", "continue_final_message"),
    *("return_full_text", "return_text", "skip_special_tokens", "clean_up_tokenization_spaces"),
}
# For each class whose rows are independent: its positional parameters, and its other known ones.
_TASKS = {
    "FeatureExtractionPipeline": (("inputs",), {"truncation", "tokenize_kwargs", "return_tensors"}),
    "FillMaskPipeline": (("inputs",), {"top_k", "targets", "tokenizer_kwargs"}),
    "ImageClassificationPipeline": (("inputs",), {"top_k", "function_to_apply"}),
    "TextClassificationPipeline": (("inputs",), {"top_k", "function_to_apply", *_TOKENIZING}),
    "TextGenerationPipeline": (("text_inputs",), _GENERATING | _TOKENIZING),
    "TokenClassificationPipeline": (
        ("inputs",),
        {"aggregation_strategy", "ignore_labels", "stride"},
    ),
    "ZeroShotClassificationPipeline": (
        ("sequences", "candidate_labels"),
        {"hypothesis_template", "multi_label"},
    ),
}
_NOT_IN_KEY = {"batch_size", "num_workers"}
_SHOWS_PADDING = ("FeatureExtractionPipeline", "TextGenerationPipeline")


class PipelineAdapter(Adapter):
    cached = ("__call__",)
    delegating = ("predict", "transform")
    package = "transformers"

    @staticmethod
    def accepts(model: Any) -> bool:
        return derives_from(model, "transformers", "Pipeline")

    def contents(self) -> Kwargs:
        return {name: value for name, value in vars(self.model).items() if name != "call_count"}

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        pipeline = self.model
        task = type(pipeline).__name__
        if task not in _TASKS or package_of(type(pipeline)) != self.package:
            raise Uncached("this kind of pipeline is not known")
        positional, keywords = _TASKS[task]
        inputs, options = bind(args, kwargs, positional, keywords | _NOT_IN_KEY)
        single = _is_row(task, inputs)
        if not (single or (type(inputs) is list and all(_is_row(task, row) for row in inputs))):
            raise Uncached("this kind of input is not known")
        try:
            _check(pipeline, task, options)
        except AttributeError as error:
            raise Uncached(f"this version of transformers is not known: {error}") from None

        def run(rows: list[Any]) -> Any:
            output = pipeline(rows, **options)
            return [output] if task == "FillMaskPipeline" and len(rows) == 1 else output

        def finish(output: list[Any]) -> Any:
            if task == "TextClassificationPipeline" and type(inputs) is str:
                return output[0] if "top_k" in options else output
            return (
                output[0] if single or (task == "FillMaskPipeline" and len(output) == 1) else output
            )

        key = {name: value for name, value in options.items() if name not in _NOT_IN_KEY}
        key["autocast"] = autocast_state(pipeline.device)
        return Plan([inputs] if single else inputs, run, key, finish)


def _is_row(task: str, value: Any) -> bool:
    if task == "ImageClassificationPipeline":  # where a string names a file, which may change
        return derives_from(value, "PIL", "Image")
    if task == "TextClassificationPipeline" and type(value) is dict:
        return value.keys() <= {"text", "text_pair"} and all(type(v) is str for v in value.values())
    if task == "TextGenerationPipeline" and type(value) is list:  # a chat
        return bool(value) and all(
            type(m) is dict and {"role", "content"} <= m.keys() for m in value
        )
    return type(value) is str


def _check(pipeline: Any, task: str, options: Kwargs) -> None:
    """Raise `Uncached` if the call may sample, or its answers depend on the batch."""
    if any(module.training for module in pipeline.model.modules()):
        raise Uncached("the model is in training mode")
    if task in _SHOWS_PADDING and (options.get("batch_size") or pipeline._batch_size or 1) != 1:
        raise Uncached("with batch_size above 1, rows are padded to the longest")
    if pipeline._preprocess_params.get("offset_mapping"):
        raise Uncached("offset_mapping belongs to one batch")
    if task == "TextGenerationPipeline":
        given = pipeline._generate_kwargs | pipeline._forward_params
        if unknown := given.keys() - _GENERATING - {"prefix_length"}:
            raise Uncached(f"the effect of the pipeline's {unknown.pop()}= is not known")
        config = pipeline.model.generation_config
        # The pipeline's own default is to sample, so a model that does not say also samples.
        if (given | options).get("do_sample", config.do_sample) is not False:
            raise Uncached("it samples. Pass do_sample=False")
        if config.max_time is not None:
            raise Uncached("max_time makes its length depend on the clock")
