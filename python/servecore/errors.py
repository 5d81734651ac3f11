"""servecore's exceptions. Each also derives from the builtin that a caller would expect."""


class Error(Exception):
    """The base of servecore's errors."""


class ModelNotFound(Error, LookupError):
    """There is no such model or version."""


class ModelUnavailable(Error, RuntimeError):
    """The model is loading, failed to load or was unloaded, or its repository is shutting down."""


class QueueFull(ModelUnavailable):
    """Too many requests or rows are waiting for the model."""


class DeadlineExceeded(Error, TimeoutError):
    """The request's time ran out before it was answered."""


class InvalidRequest(Error, ValueError):
    """The request is malformed, or does not match the model's inputs and outputs."""


class InvalidConfig(Error, ValueError):
    """A model's configuration is malformed or unsupported, or a disk tier's folder is refused."""


class InferenceError(Error, RuntimeError):
    """The model raised an error, or returned outputs that its configuration does not allow.

    `code` is the name of the `TritonError` code that a Python model gave, such as "NOT_FOUND".
    """

    code: str = "INTERNAL"


class StreamLost(Error, RuntimeError):
    """A caller lost a memoized generator's run, and a new run began with other items."""


class DiskError(Error, OSError):
    """The disk tier could not record an invalidation or a deletion. No lookup or put raises it."""


class CudaError(Error, RuntimeError):
    """CUDA is not usable here, or a CUDA call failed. The message names the call."""
