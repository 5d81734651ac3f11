"""Finds and calls NVRTC, CUDA's run-time compiler.

A driver cannot run what a newer major version of NVRTC compiles. NVIDIA's loader, cuda-pathfinder,
takes the newest that it finds, and CuPy then gets the same one. So we load one by its version.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from servecore.errors import CudaError


class Nvrtc:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor = c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"
        if path.is_absolute():  # some releases do not look beside themselves for this
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path.with_name(f"libnvrtc-builtins.so.{self.version}")))

    def architectures(self) -> list[int]:
        """Return the compute capabilities that it compiles for, such as 75 for 7.5."""
        self._call("nvrtcGetNumSupportedArchs", byref(count := c_int()))
        self._call("nvrtcGetSupportedArchs", supported := (c_int * count.value)())
        return list(supported)

    def compile(self, source: bytes, options: list[bytes]) -> bytes:
        """Return a cubin."""
        program, array = c_void_p(), (c_char_p * len(options))(*options)
        self._call("nvrtcCreateProgram", byref(program), source, b"kernels.cu", 0, None, None)
        try:
            self._call("nvrtcCompileProgram", program, len(options), array)
        except CudaError as error:
            log = self._read("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise CudaError(f"{error}\n{log}") from None
        else:
            return self._read("nvrtcGetCUBIN", program)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _read(self, getter: str, program: c_void_p) -> bytes:
        self._call(f"{getter}Size", program, byref(size := c_size_t()))
        self._call(getter, program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CudaError(f"{name} failed: {self._library.nvrtcGetErrorString(status).decode()}")


def load(major: int) -> Nvrtc | None:
    """Return the NVRTC of one major version, if it is installed."""
    for folder in _folders(major):
        with contextlib.suppress(OSError):
            return Nvrtc(folder / f"libnvrtc.so.{major}")
    return None


def is_installed(major: int) -> bool:
    """Whether a package or a toolkit has this version. Unlike `load`, it cannot affect CuPy."""
    return any(os.path.exists(folder / f"libnvrtc.so.{major}") for folder in _folders(major))


def _folders(major: int) -> Iterator[Path]:
    in_wheel = "nvidia/cuda_nvrtc/lib" if major == 12 else f"nvidia/cu{major}/lib"
    for entry in sys.path:
        yield Path(entry, in_wheel).absolute()
    if conda := os.getenv("CONDA_PREFIX"):
        yield Path(conda, "lib")
    yield Path()  # the dynamic linker's own search
    for toolkit in filter(None, (os.getenv("CUDA_PATH"), os.getenv("CUDA_HOME"))):
        yield from (Path(toolkit, "lib64"), Path(toolkit, "lib"))
