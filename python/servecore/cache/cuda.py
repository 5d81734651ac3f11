"""CUDA set-up. The extension calls this module on first use, and makes all other calls itself."""

from typing import Any

from servecore import _core, errors, extras

# The extension declares the driver's functions as they are in CUDA 12.0.
_ABI_VERSION = 12000


def resolve_driver(names: list[str]) -> list[int]:
    """Return the addresses of the named driver functions, in their legacy default stream forms."""
    driver = extras.require("cuda.bindings.driver", extra="cuda")
    try:
        status, version = driver.cuDriverGetVersion()
    except (RuntimeError, OSError) as error:
        message = f"no CUDA driver could be loaded, and GPU memory needs one: {error}"
        raise errors.CudaError(message) from error
    _check("cuDriverGetVersion", status)

    # Check the versions here, because cuModuleLoadData would only report an invalid image.
    offered, (needed, _) = version // 1000, _call(_load_nvrtc(), "nvrtcVersion")
    if offered < needed:
        raise errors.CudaError(
            f"the driver is for CUDA {offered}, and cannot run what NVRTC {needed} compiles. "
            f"Update the driver, or replace cuda-bindings and NVRTC with those of CUDA {offered}."
        )

    flags = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    addresses = []
    for name in names:
        status, address, _ = driver.cuGetProcAddress(name.encode(), _ABI_VERSION, flags)
        _check(f"cuGetProcAddress({name})", status)
        if not address:  # for an unknown name, the driver reports success and gives no address
            raise errors.CudaError(f"cuGetProcAddress found no {name}. Update the CUDA driver.")
        addresses.append(int(address))
    return addresses


def compile_kernels(major: int, minor: int) -> bytes:
    """Compile the extension's kernels to a cubin for a compute capability. Needs no driver."""
    nvrtc = _load_nvrtc()
    architecture = 10 * major + minor
    (supported,) = _call(nvrtc, "nvrtcGetSupportedArchs")
    if architecture not in supported:
        release = "{}.{}".format(*_call(nvrtc, "nvrtcVersion"))
        known = ", ".join(f"{number // 10}.{number % 10}" for number in supported)
        raise errors.CudaError(
            f"NVRTC {release} cannot compile for this GPU's compute capability, {major}.{minor}. "
            f"It supports {known}. Install cuda-bindings and NVRTC of a version that has it."
        )

    source = _core.CUDA_KERNELS.encode()
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d" % architecture]
    (program,) = _call(nvrtc, "nvrtcCreateProgram", source, b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            log = _read(nvrtc, "nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise errors.CudaError(f"nvrtcCompileProgram failed: {status.name}\n{log}")
        return _read(nvrtc, "nvrtcGetCUBIN", program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _load_nvrtc() -> Any:
    nvrtc = extras.require("cuda.bindings.nvrtc", extra="cuda")
    try:
        nvrtc.nvrtcVersion()  # the bindings load the library at the first call
    except (RuntimeError, OSError) as error:
        message = 'NVRTC could not be loaded. Install it with: pip install "servecore[cuda]"'
        raise errors.CudaError(message) from error
    return nvrtc


def _read(nvrtc: Any, getter: str, program: object) -> bytes:
    (size,) = _call(nvrtc, f"{getter}Size", program)
    buffer = bytearray(size)
    _call(nvrtc, getter, program, buffer)
    return bytes(buffer)


def _call(nvrtc: Any, name: str, *arguments: object) -> tuple[Any, ...]:
    status, *results = getattr(nvrtc, name)(*arguments)
    _check(name, status)
    return tuple(results)


def _check(call: str, status: Any) -> None:
    if status != 0:
        raise errors.CudaError(f"{call} failed: {status.name}")
