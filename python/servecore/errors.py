"""Our errors. Each is also the builtin that a caller would expect."""


class Error(Exception):
    """The base of servecore's errors."""


class ModelNotFound(Error, LookupError):
    """There is no such model or version."""


class ModelUnavailable(Error, RuntimeError):
    """The model is not ready: it is loading, failed to load or was unloaded, or we are stopping."""


class InvalidRequest(Error, ValueError):
    """The request is the caller's mistake."""


class InvalidConfig(Error, ValueError):
    """A model's configuration cannot be read, or asks for what cannot be done."""


class InferenceError(Error, RuntimeError):
    """The model failed, or returned what its configuration does not allow."""


class CudaError(Error, RuntimeError):
    """CUDA cannot be used here, or one of its calls failed. The message names the call."""
