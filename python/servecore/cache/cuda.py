"""CUDA set-up. The extension calls this module on first use, and makes all other calls itself."""

from ctypes import byref, c_uint64, c_void_p

from servecore import _core
from servecore.cache import kernel_files, nvrtc
from servecore.errors import CudaError
from servecore.values import cuda_driver

# The extension declares the driver's functions as they are in CUDA 12.0.
_ABI_VERSION = 12000
_LEGACY_STREAM = c_uint64(1)  # CU_GET_PROC_ADDRESS_LEGACY_STREAM
_OLDEST, _NEWEST = 12, 13  # the major versions of CUDA that have an extra
_OLDEST_ARCHITECTURE_OF_NEWEST = 75


def resolve_driver(names: list[str]) -> list[int]:
    """Return the addresses of the named driver functions, in their legacy default stream forms."""
    if (driver := cuda_driver.library()) is None or (major := cuda_driver.major_version()) is None:
        if not any(map(nvrtc.load, (_NEWEST, _OLDEST))):
            raise _missing_extra("cuda", "a CUDA driver and NVRTC. Install NVRTC")
        raise CudaError("no CUDA driver (libcuda.so.1) could be loaded, and GPU memory needs one")
    if major < _OLDEST:
        raise CudaError(f"the driver is for CUDA {major}. Update it to CUDA {_OLDEST} or newer.")
    addresses = []
    for name in names:
        found = c_void_p()
        driver.cuGetProcAddress_v2(name.encode(), byref(found), _ABI_VERSION, _LEGACY_STREAM, None)
        if not found.value:  # for an unknown name, the driver may report success
            raise CudaError(f"cuGetProcAddress found no {name}. Update the CUDA driver.")
        addresses.append(found.value)
    return addresses


def compile_kernels(major: int, minor: int) -> bytes:
    """Return the extension's kernels as a cubin for a compute capability. Needs no driver."""
    architecture = 10 * major + minor
    compiler, source = _compiler_for(architecture), _core.CUDA_KERNELS.encode()
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d" % architecture]
    key = kernel_files.key_of(source, options, compiler.version)
    if (cubin := kernel_files.read(key)) is None:
        kernel_files.write(key, cubin := compiler.compile(source, options))
    return cubin


def _compiler_for(architecture: int) -> nvrtc.Nvrtc:
    """Return the newest NVRTC that suits both the driver and the GPU."""
    offered, unsuitable = cuda_driver.major_version() or _NEWEST, None
    for compiler in filter(None, map(nvrtc.load, range(offered, _OLDEST - 1, -1))):
        if architecture in compiler.architectures():
            return compiler
        unsuitable = unsuitable or compiler
    is_old = offered < _NEWEST or architecture < _OLDEST_ARCHITECTURE_OF_NEWEST
    wanted = _OLDEST if is_old else _NEWEST
    install = f'pip install "servecore[cuda{wanted}]"'
    if unsuitable:
        known = ", ".join(f"{number / 10}" for number in unsuitable.architectures())
        raise CudaError(
            f"NVRTC {unsuitable.version} cannot compile for this GPU's compute capability, "
            f"{architecture / 10}. It supports {known}. Try the latest NVRTC {wanted}: {install}"
        )
    if offered < _NEWEST and nvrtc.is_installed(_NEWEST):
        raise CudaError(
            f"the driver is for CUDA {offered}, and cannot run what NVRTC {_NEWEST} compiles. "
            f"Install NVRTC {wanted} with: {install}"
        )
    raise _missing_extra(f"cuda{wanted}", f"NVRTC {wanted}. Install it")


def _missing_extra(extra: str, what: str) -> ModuleNotFoundError:
    message = f'this needs {what} with: pip install "servecore[{extra}]"'
    return ModuleNotFoundError(message, name="nvidia")
