"""Turns texts into token ids, truncated to 128 tokens and padded to the batch's longest text."""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        if not (folder / "tokenizer.json").is_file():
            raise FileNotFoundError("there is no tokenizer.json: run examples/fetch_models.py")
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
            tokenizer.padding = tokenizers.Padding(length=None)
            tokenizer = tokenizer.compile()
        else:
            tokenizer.enable_padding()
        self._tokenizer = tokenizer

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._tokenize(request) for request in requests]

    def _tokenize(self, request: Any) -> Any:
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        try:
            encodings = self._tokenizer.encode_batch([text.decode() for text in texts.ravel()])
        except UnicodeDecodeError:
            error = pb_utils.TritonError("a text is not UTF-8", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        outputs = {
            "input_ids": [encoding.ids for encoding in encodings],
            "attention_mask": [encoding.attention_mask for encoding in encodings],
            "token_type_ids": [encoding.type_ids for encoding in encodings],
        }
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array(rows, np.int64)) for name, rows in outputs.items()]
        )
