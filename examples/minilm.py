"""A real model to put behind the cache: MiniLM sentence embeddings on onnxruntime."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read when onnxruntime is imported.

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

NAME = "Xenova/all-MiniLM-L6-v2"

Embeddings = NDArray[np.float32]


class DownloadError(Exception):
    """The model is not on this machine, and cannot be downloaded."""


class MiniLM:
    """Downloads the model (90 MB) on first use."""

    def __init__(self) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(download("tokenizer.json"))
        # The file pads every text to 128 tokens, which would exaggerate the cache's speed-up.
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
            tokenizer.padding = tokenizers.Padding(length=None)
            tokenizer = tokenizer.compile()
        else:
            tokenizer.enable_padding()
        self._tokenizer = tokenizer
        self._session = onnxruntime.InferenceSession(
            download("onnx/model.onnx"), providers=["CPUExecutionProvider"]
        )
        self.embed(["The first call is slow, so it is made before anything is timed."])

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode_batch([text])[0].ids)

    def embed(self, texts: list[str]) -> Embeddings:
        """Returns one unit vector of 384 floats for each text: the mean over its tokens."""
        encodings = self._tokenizer.encode_batch([*texts])
        ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self._session.run(None, inputs)
        sums: Embeddings = np.einsum("btd,bt->bd", tokens, mask.astype(np.float32))
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return sums


def download(filename: str) -> str:
    try:
        return hf_hub_download(NAME, filename)
    except Exception as error:  # The hub client's errors have no narrower common base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise DownloadError(f"cannot download {NAME}: {reason}") from error
