"""Finding the driver and compiling the kernels, with the real NVRTC 12 and 13 but no GPU."""

import os
import subprocess

import pytest

from servecore import _core, errors
from servecore.cache import nvrtc
from servecore.cache.cuda import compile_kernels, resolve_driver
from servecore.values import cuda_driver

# A driver with one GPU, which only resolves function addresses. The address that it gives for
# cuInit encodes the ABI version and the flags of the request.
STUB_DRIVER = """
#include <stdlib.h>
#include <string.h>

static int is_initialised;

int cuInit(unsigned flags) { return is_initialised = 1, 0; }
int cuDriverGetVersion(int* out) { return *out = atoi(getenv("STUB_VERSION")), 0; }
int cuDeviceGetCount(int* out) { return *out = 1, is_initialised ? 0 : 3; }
int cuDeviceGet(int* out, int ordinal) { return *out = ordinal, 0; }
int cuDeviceGetAttribute(int* out, int which, int device) { return *out = which == 75 ? 8 : 6, 0; }
int cuGetProcAddress_v2(const char* name, long* out, int abi, long flags, int* status) {
  return *out = strcmp(name, "cuInit") ? 0 : 10 * abi + flags, 0;
}
"""


@pytest.fixture(autouse=True)
def kernel_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(cuda_driver, "library", lambda: None)
    return tmp_path / "caches/servecore-kernels"


@pytest.fixture(scope="module")
def stub_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stub")
    command = ["g++", "-xc", "-", "-shared", "-fPIC", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=STUB_DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def with_stub(stub_folder, monkeypatch, run_python):
    """Return what an expression gives or raises in a process whose driver has this version."""

    def with_stub(version, expression):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(stub_folder), prepend=os.pathsep)
        monkeypatch.setenv("STUB_VERSION", str(version))
        return run_python(f"""
            from servecore.cache.cuda import CudaError, _compiler_for, cuda_driver, resolve_driver

            try:
                print({expression})
            except CudaError as error:
                print(error)
        """)

    return with_stub


@pytest.fixture
def host(monkeypatch):
    """Pretend that the driver is for one version of CUDA, and that only some NVRTCs are there."""

    def host(driver, *installed):
        folders = nvrtc._folders
        monkeypatch.setattr(cuda_driver, "major_version", lambda: driver)
        monkeypatch.setattr(nvrtc, "_folders", lambda n: folders(n) if n in installed else [])

    return host


@pytest.fixture
def compilations(monkeypatch):
    """Replace the compiler with a quick one, whose cubin names what it was given."""
    made = []

    def compile(self, source, options):
        made.append(repr((self.version, len(source), options)).encode())
        return made[-1]

    monkeypatch.setattr(nvrtc.Nvrtc, "compile", compile)
    return made


@pytest.mark.parametrize(
    ("release", "capability"),
    [
        (13, (7, 5)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(13, (9, 0)), (13, (12, 1)), (12, (6, 0)), (12, (9, 0))]
        ),
    ],
    ids=str,
)
def test_kernels_compile_to_a_cubin(host, release, capability):
    host(release, 12, 13)
    cubin = compile_kernels(*capability)
    assert type(cubin) is bytes
    assert cubin.startswith(b"\x7fELF")
    assert b"\0hash_leaves\0" in cubin
    assert b"\0copy_pieces\0" in cubin
    # The ELF header's flags have the architecture, in a place that depends on its ABI version.
    assert cubin[48 if cubin[8] < 8 else 49] == 10 * capability[0] + capability[1]


@pytest.mark.parametrize(("major", "minor"), [(3, 0), (99, 0)])
def test_unsupported_capability_is_named_with_the_supported_ones(major, minor):
    with pytest.raises(errors.CudaError, match=rf"capability, {major}\.{minor}\. It .* 9\.0"):
        compile_kernels(major, minor)


def test_failed_compilation_names_the_call_and_shows_the_log(monkeypatch):
    monkeypatch.setattr(_core, "CUDA_KERNELS", "int x = undeclared;")
    with pytest.raises(errors.CudaError, match=r"(?s)nvrtcCompileProgram failed.*undeclared"):
        compile_kernels(9, 0)


def test_missing_driver_is_reported_on_every_call():
    for _ in range(2):
        with pytest.raises(errors.CudaError, match="no CUDA driver"):
            resolve_driver(["cuInit"])


def test_functions_are_resolved_for_cuda_12_and_the_legacy_stream(with_stub):
    assert with_stub(13000, "resolve_driver(['cuInit'])") == "[120001]"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "error"), [(12020, "found no cuMemAlloc"), (11080, "CUDA 11")])
def test_a_driver_that_is_too_old_is_named(with_stub, version, error):
    assert error in with_stub(version, "resolve_driver(['cuInit', 'cuMemAlloc'])")


@pytest.mark.slow
def test_a_cuda_12_driver_never_loads_nvrtc_13(with_stub):
    maps = with_stub(12020, "_compiler_for(86) and open('/proc/self/maps').read()")
    assert ("libnvrtc.so.12" in maps, "libnvrtc.so.13" in maps) == (True, False)


def test_finding_the_gpus_leaves_the_driver_uninitialised(with_stub):
    found = with_stub(13000, "cuda_driver.compute_capabilities(), cuda_driver.is_unused()")
    assert found == "[8.6] True"


@pytest.mark.parametrize(
    ("driver", "installed", "capability", "chosen"),
    [(12, (12, 13), 9, 12), (13, (12, 13), 9, 13), (13, (12,), 9, 12), (13, (12, 13), 7, 12)],
)
def test_the_newest_nvrtc_that_suits_is_chosen(
    host, compilations, driver, installed, capability, chosen
):
    host(driver, *installed)
    assert compile_kernels(capability, 0).startswith(b"('%d." % chosen)


@pytest.mark.parametrize(
    ("driver", "installed", "capability", "error", "extra"),
    [
        (12, (), 9, ModuleNotFoundError, "cuda12"),
        (13, (), 9, ModuleNotFoundError, "cuda13"),
        (13, (), 7, ModuleNotFoundError, "cuda12"),
        (12, (13,), 9, errors.CudaError, "cuda12"),
        (13, (13,), 7, errors.CudaError, "cuda12"),
    ],
)
def test_the_error_names_the_extra_to_install(host, driver, installed, capability, error, extra):
    host(driver, *installed)
    with pytest.raises(error, match=rf'pip install "servecore\[{extra}\]"'):
        compile_kernels(capability, 0)


def test_with_neither_driver_nor_nvrtc_the_extra_is_named(host):
    host(None)
    with pytest.raises(ModuleNotFoundError, match=r'driver.*pip install "servecore\[cuda\]"'):
        resolve_driver(["cuInit"])


def test_kernels_are_kept_by_source_architecture_and_compiler(host, compilations, monkeypatch):
    def compile_twice(*capability):
        assert compile_kernels(*capability) == compile_kernels(*capability) == compilations[-1]

    compile_twice(9, 0)
    compile_twice(8, 0)
    monkeypatch.setattr(_core, "CUDA_KERNELS", "// another release")
    compile_twice(8, 0)
    host(12, 12)
    compile_twice(8, 0)
    assert len(compilations) == len(set(compilations)) == 4


DAMAGE = {
    "empty": lambda file, other: file.write_bytes(b""),
    "cut short": lambda file, other: file.write_bytes(file.read_bytes()[:-1]),
    "of another key": lambda file, other: other.replace(file),
    "writable by others": lambda file, other: file.chmod(0o666),
    "a pipe": lambda file, other: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_a_miss_and_is_replaced(kernel_folder, compilations, damage):
    cubin = compile_kernels(9, 0)
    (file,) = kernel_folder.iterdir()
    compile_kernels(8, 0)
    damage(file, *set(kernel_folder.iterdir()) - {file})
    assert compile_kernels(9, 0) == compile_kernels(9, 0) == cubin
    assert len(compilations) == 3


def test_another_users_file_is_a_miss(compilations, monkeypatch):
    compile_kernels(9, 0)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert [compile_kernels(9, 0)] * 2 == compilations


def test_a_folder_that_cannot_be_written_is_a_miss(kernel_folder, compilations):
    kernel_folder.parent.write_text("not a folder")
    assert [compile_kernels(9, 0), compile_kernels(9, 0)] == compilations
