"""Finding the driver and compiling the kernels, with the real bindings and NVRTC but no GPU."""

import ctypes
import os
import subprocess
import sys

import pytest
from cuda.bindings import nvrtc

from servecore import _core, errors
from servecore.cache.cuda import compile_kernels, resolve_driver

VERSION = 1000 * nvrtc.nvrtcVersion()[1]
NEWEST = divmod(max(nvrtc.nvrtcGetSupportedArchs()[1]), 10)

# A driver that only resolves function addresses. The address that it gives for cuInit encodes the
# ABI version and the flags of the request.
STUB_DRIVER = """
#include <cstring>

static int version(int* out) { return *out = VERSION, 0; }

extern "C" int cuGetProcAddress_v2(const char* name, void** out, int abi, long flags, int* status) {
  *out = nullptr;
  if (!std::strcmp(name, "cuGetProcAddress")) *out = (void*)cuGetProcAddress_v2;
  if (!std::strcmp(name, "cuDriverGetVersion")) *out = (void*)version;
  if (!std::strcmp(name, "cuInit")) *out = (void*)(10 * abi + flags);
  if (status) *status = *out ? 0 : 1;
  return 0;
}
"""


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@pytest.fixture
def resolve_with_stub(tmp_path, monkeypatch, run_python):
    def resolve_with_stub(version, *names):
        command = ["g++", "-xc++", "-", "-shared", "-fPIC", f"-DVERSION={version}"]
        command += ["-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=STUB_DRIVER, text=True, check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
        script = """
            import sys
            from servecore.cache.cuda import resolve_driver
            from servecore.errors import CudaError

            try:
                print(resolve_driver(sys.argv[1:]))
            except CudaError as error:
                print(error)
        """
        return run_python(script, *names)

    return resolve_with_stub


@pytest.mark.parametrize(
    "capability",
    [(7, 5), *(pytest.param(c, marks=pytest.mark.slow) for c in [(9, 0), NEWEST])],
    ids=str,
)
def test_kernels_compile_to_a_cubin(capability):
    cubin = compile_kernels(*capability)
    assert type(cubin) is bytes
    assert cubin.startswith(b"\x7fELF")
    assert b"\0hash_leaves\0" in cubin
    assert b"\0copy_pieces\0" in cubin
    assert b"sm_%d%d" % capability in cubin


@pytest.mark.parametrize(("major", "minor"), [(3, 0), (99, 0)])
def test_unsupported_capability_is_named_with_the_supported_ones(major, minor):
    with pytest.raises(errors.CudaError, match=rf"capability, {major}\.{minor}\. It .* 9\.0"):
        compile_kernels(major, minor)


def test_failed_compilation_names_the_call_and_shows_the_log(monkeypatch):
    monkeypatch.setattr(_core, "CUDA_KERNELS", "int x = undeclared;")
    with pytest.raises(errors.CudaError, match=r"(?s)nvrtcCompileProgram failed.*undeclared"):
        compile_kernels(9, 0)


@pytest.mark.skipif(has_driver(), reason="this machine has a CUDA driver")
def test_missing_driver_is_reported_on_every_call():
    for _ in range(2):
        with pytest.raises(errors.CudaError, match="no CUDA driver"):
            resolve_driver(["cuInit"])


def test_functions_are_resolved_for_cuda_12_and_the_legacy_stream(resolve_with_stub):
    assert resolve_with_stub(VERSION, "cuInit") == "[120001]"


@pytest.mark.slow
def test_function_that_the_driver_lacks_is_named(resolve_with_stub):
    assert "found no cuMemAlloc" in resolve_with_stub(VERSION, "cuInit", "cuMemAlloc")


@pytest.mark.slow
def test_driver_too_old_for_the_compiler_is_refused(resolve_with_stub):
    older = VERSION - 1000
    assert f"the driver is for CUDA {older // 1000}" in resolve_with_stub(older, "cuInit")


@pytest.mark.parametrize("use", [lambda: resolve_driver(["cuInit"]), lambda: compile_kernels(9, 0)])
def test_missing_bindings_name_the_extra(monkeypatch, use):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "servecore\[cuda\]"'):
        use()


def test_missing_nvrtc_names_the_extra(monkeypatch):
    def fail_to_load():
        raise RuntimeError("libnvrtc.so: no such file")

    monkeypatch.setattr(nvrtc, "nvrtcVersion", fail_to_load)
    with pytest.raises(errors.CudaError, match=r'NVRTC .* pip install "servecore\[cuda\]"'):
        compile_kernels(9, 0)
