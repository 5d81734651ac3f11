"""The `onnxruntime` backend."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from servecore.errors import InferenceError, InvalidConfig, InvalidRequest
from servecore.extras import require
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.backends.onnx.file_scan import mapped, scan_file
from servecore.models.backends.onnx.graph import read_graph_tensors, reconcile
from servecore.models.backends.options import (
    Parser,
    choice_parser,
    logger,
    parse_count,
    read_options,
)
from servecore.models.backends.strings import as_bytes, as_text
from servecore.models.config.datatypes import data_type_of, numpy_dtype
from servecore.models.config.parameters import parse_flag
from servecore.models.config.types import Config

_CUDA = "CUDAExecutionProvider"
_ONNX_BFLOAT16 = 16
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_SESSION_FLAGS = (
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)
_CUDA_OPTIONS: dict[str, Parser] = {
    "cudnn_conv_algo_search": choice_parser("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "gpu_mem_limit": parse_count,
    "arena_extend_strategy": choice_parser("kNextPowerOfTwo", "kSameAsRequested"),
    "do_copy_in_default_stream": lambda text: int(parse_flag(text)),
}
_OPTIONS: dict[str, Parser] = {
    "intra_op_thread_count": parse_count,
    "inter_op_thread_count": parse_count,
    "execution_mode": choice_parser("ORT_SEQUENTIAL", "ORT_PARALLEL"),
    "enable_mem_arena": parse_flag,
    "enable_mem_pattern": parse_flag,
    _ARENA_SHRINKAGE: str,
    **dict.fromkeys(_SESSION_FLAGS, parse_flag),
    **_CUDA_OPTIONS,
}
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}


class OnnxBackend(Backend):
    """Runs `model.onnx`: a file, or a folder with a `model.onnx` and its external weights."""

    filenames = ("model.onnx",)
    is_self_contained = True
    _leaves_cycles = False

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        options = read_options("onnxruntime", spec, _OPTIONS)
        self._ort = ort = require("onnxruntime", extra="onnx")
        path = spec.file / "model.onnx" if spec.file.is_dir() else spec.file
        if not path.is_file():
            raise InvalidConfig(f"{spec.file} is a folder, so it must hold a model.onnx")
        providers = _providers(ort, options, spec.gpu)
        scan = scan_file(path)
        self._session = _open_session(
            ort,
            path,
            scan.weight_files,
            providers,
            lambda: _session_options(ort, options, spec.config),
        )
        # By default, ONNX Runtime falls back to the CPU if CUDA fails, at load or during a run.
        self._session.disable_fallback()
        if spec.gpu is not None and _CUDA not in self._session.get_providers():
            raise InvalidConfig(f"ONNX Runtime could not start CUDA on GPU {spec.gpu}; see its log")
        self._run_options = None
        if _ARENA_SHRINKAGE in options:
            self._run_options = ort.RunOptions()
            self._run_options.add_run_config_entry(_ARENA_SHRINKAGE, options[_ARENA_SHRINKAGE])

        self._inputs, outputs = read_graph_tensors(self._session, scan.scalars)
        reconcile(self.config, "input", self._inputs)
        reconcile(self.config, "output", outputs)
        self._outputs = {
            name: tensor.data_type for name, tensor in outputs.items() if tensor.data_type
        }
        self._required = [name for name, tensor in self._inputs.items() if not tensor.optional]

    @classmethod
    def prefers_gpu(cls) -> bool:
        return _CUDA in require("onnxruntime", extra="onnx").get_available_providers()

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        names = list(outputs or self._outputs)
        self._check_request(inputs, names)
        feed = {name: self._to_onnx(name, array) for name, array in inputs.items()}
        try:
            if any(self._outputs[name] == "TYPE_BF16" for name in names):
                results = self._run_with_bfloat16_outputs(names, feed)
            else:
                results = self._session.run(names, feed, self._run_options)
        except self._ort.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            raise InvalidRequest(str(error)) from error
        except Exception as error:
            raise InferenceError(str(error)) from error
        return {
            name: as_bytes(array) if array.dtype.kind == "O" else array
            for name, array in zip(names, results, strict=True)
            if array is not None
        }

    def close(self) -> None:
        self._session = None

    def _check_request(self, inputs: Tensors, outputs: list[str]) -> None:
        """Check a request against the graph.

        The repository checks requests against the config, but a config cannot declare a tensor of
        unknown rank, so it may have no inputs or no outputs to check against.
        """
        for side, names, known in (
            ("input", inputs, self._inputs),
            ("output", outputs, self._outputs),
        ):
            for name in names:
                if name not in known:
                    raise InvalidRequest(f"unknown {side} {name!r}; expected {', '.join(known)}")
        for name in self._required:
            if name not in inputs:
                raise InvalidRequest(f"input {name!r} is missing")
        if "input" not in self.config:
            for name, array in inputs.items():
                expected = self._inputs[name].data_type
                if data_type_of(array.dtype) != expected:
                    raise InvalidRequest(f"input {name!r} is {array.dtype}; expected {expected}")

    def _to_onnx(self, name: str, array: Any) -> Any:
        data_type = self._inputs[name].data_type
        if data_type == "TYPE_STRING":
            return as_text(name, array)  # ONNX Runtime would call str() on bytes.
        if data_type == "TYPE_BF16":
            bits = np.asarray(array, order="C").view(np.uint16)
            return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_BFLOAT16)
        return array

    def _run_with_bfloat16_outputs(self, names: list[str], feed: Tensors) -> list[Any]:
        """Run without ONNX Runtime's conversion to NumPy, which has no bfloat16."""
        wrap = self._ort.OrtValue.ortvalue_from_numpy
        feed = {
            name: wrap(np.asarray(value, order="C")) if isinstance(value, np.ndarray) else value
            for name, value in feed.items()
        }
        results = []
        for value in self._session.run_with_ort_values(names, feed, self._run_options):
            if value.data_type() == "tensor(bfloat16)":
                array = np.empty(value.shape(), numpy_dtype("TYPE_BF16"))
                if array.size:
                    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
                results.append(array)
            else:
                results.append(value.numpy().copy())
        return results


def _session_options(ort: Any, options: Mapping[str, Any], config: Config) -> Any:
    session = ort.SessionOptions()
    # Given a count of 0, ONNX Runtime pins a thread to every core of the machine, ignoring this
    # thread's CPU affinity.
    cpus = len(os.sched_getaffinity(0))
    default_threads = cpus if cpus < (os.cpu_count() or 0) else 0
    session.intra_op_num_threads = options.get("intra_op_thread_count") or default_threads
    session.inter_op_num_threads = options.get("inter_op_thread_count") or default_threads
    mode = options.get("execution_mode", "ORT_SEQUENTIAL")
    session.execution_mode = getattr(ort.ExecutionMode, mode)
    session.enable_cpu_mem_arena = options.get("enable_mem_arena", True)
    session.enable_mem_pattern = options.get("enable_mem_pattern", True)
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    session.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, _GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    for key in _SESSION_FLAGS:
        if key in options:
            session.add_session_config_entry(key, str(int(options[key])))
    return session


def _open_session(
    ort: Any, path: Path, weights: set[str], providers: list[Any], new_options: Callable[[], Any]
) -> Any:
    """Load a graph, copying its external weights into memory if ONNX Runtime can.

    By default, ONNX Runtime keeps the weight files memory-mapped, so overwriting one would change
    the answers of a loaded model.
    """

    def open_with(options: Any) -> Any:
        return ort.InferenceSession(str(path), options, providers=providers, enable_fallback=False)

    if not weights:
        return open_with(new_options())
    names = sorted(weights)
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts or not (path.parent / name).is_file():
            raise InvalidConfig(f"the graph's weights {name!r} are not a file in {path.parent}")
    try:
        with contextlib.ExitStack() as stack:
            views = [stack.enter_context(mapped(path.parent / name)) for name in names]
            options = new_options()
            options.add_external_initializers_from_files_in_memory(names, views, [*map(len, views)])
            return open_with(options)
    except Exception as error:  # for example, an old release, or a tensor of over 2 GiB
        reason = str(error)
    session = open_with(new_options())
    logger.warning("%s keeps its weights mapped, so do not overwrite them: %s", path, reason)
    return session


def _providers(ort: Any, options: Mapping[str, Any], gpu: int | None) -> list[Any]:
    if gpu is None:
        return ["CPUExecutionProvider"]
    if _CUDA not in ort.get_available_providers():
        raise InvalidConfig(
            f"this instance is for GPU {gpu}, but ONNX Runtime has no {_CUDA}. "
            "Install onnxruntime-gpu in place of onnxruntime, or use KIND_CPU"
        )
    chosen = {key: options[key] for key in _CUDA_OPTIONS if key in options}
    return [(_CUDA, {"device_id": gpu, **chosen})]
