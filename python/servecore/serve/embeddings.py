"""Turns any number of texts into vectors, with a model that takes a string and gives a vector."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InferenceError, InvalidRequest, ModelUnavailable
from servecore.models import Outputs
from servecore.models.backends.device_tensors import host_copies
from servecore.models.runtime.signature import Signature
from servecore.serve.service import Service

_MAX_ATTEMPTS = 3


def embeds_text(signature: Signature) -> bool:
    if len(signature.inputs) != 1 or len(signature.outputs) != 1:
        return False
    (text,), (vector,) = signature.inputs.values(), signature.outputs.values()
    # A model that does not batch may still take a list of texts, and give a list of vectors.
    has_rows = not signature.max_batch_size and text.dims[:1] == vector.dims[:1] == (-1,)
    return (
        text.data_type == "TYPE_STRING"
        and set(text.dims) <= {1, -1}
        and vector.data_type not in ("TYPE_STRING", "TYPE_BOOL")
        and sum(extent != 1 for extent in vector.dims[has_rows:]) <= 1
    )


async def embed(
    service: Service, name: str, texts: Sequence[bytes], *, fresh: bool
) -> list[NDArray[np.float32]]:
    """Vectors of two versions cannot be compared, so this starts again if the model is swapped."""
    for _ in range(_MAX_ATTEMPTS):
        identity = service.identity(name)
        vectors = await _embed_in_batches(service, name, texts, fresh=fresh)
        if service.identity(name) == identity:
            return vectors
    raise ModelUnavailable(f"model {name!r} kept changing during the request; try again")


async def _embed_in_batches(
    service: Service, name: str, texts: Sequence[bytes], *, fresh: bool
) -> list[NDArray[np.float32]]:
    if not embeds_text(signature := service.signature(name, None)):
        raise InvalidRequest(
            f"model {name!r} must declare one input, a string, and one output, a vector"
        )
    ((input_name, spec),), vectors = signature.inputs.items(), list[NDArray[np.float32]]()
    size = signature.max_batch_size or 1
    shape = (-1,) * bool(signature.max_batch_size) + (1,) * len(spec.dims)
    for start in range(0, len(texts), size):
        batch = np.array(texts[start : start + size], object)
        found = service.infer(name, None, {input_name: batch.reshape(shape)}, None, None, fresh)
        outputs = list(host_copies(found if isinstance(found, Outputs) else await found).values())
        if len(outputs) != 1 or not _has_vectors(outputs[0], len(batch), signature):
            raise InferenceError(f"model {name!r} did not return one vector for each text")
        vectors.extend(outputs[0].astype("<f4").reshape(len(batch), -1))
    return vectors


def _has_vectors(output: NDArray[np.generic], count: int, signature: Signature) -> bool:
    """A Python model's output may not be what its config declares."""
    shape = output.shape if signature.max_batch_size else (1, *output.shape)
    if len(shape) == 1 and any(spec.dims for spec in signature.outputs.values()):
        return False  # one text's vector, which is as long as the batch
    has_numbers = output.dtype.kind not in "OSUTb" and output.size > 0
    return has_numbers and shape[:1] == (count,) and sum(n != 1 for n in shape[1:]) <= 1
