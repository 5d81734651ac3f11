# Each target installs what it needs into .venv. CONTRIBUTING.md describes the targets.
PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := $(shell find csrc cmake -type f) CMakeLists.txt
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu')
# A test that hangs prints every thread's stack and fails.
PYTEST_OPTIONS := -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true
PYTEST := $(BIN)/python -m pytest $(PYTEST_OPTIONS)
# The tests start many interpreters, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

# ARGS chooses Python tests. They then run in one process, and the C++ tests are left out.
PYTEST_ARGS := $(or $(ARGS),--numprocesses auto --maxprocesses 8 --dist worksteal)
QUICK_NATIVE := $(if $(ARGS),,native-undefined)
SLOW_NATIVE := $(if $(ARGS),,native-address native-thread native-none)

FREE_THREADED := build/free-threaded
# polars has no free-threaded wheels, and these tests need it.
NEEDS_POLARS := tests/cache/wrap tests/cache/memoize/rows/test_table_rows.py
FREE_THREADED_TESTS := tests/batching tests/cache tests/ps/test_threads.py $(addprefix --ignore=,$(NEEDS_POLARS))

.PHONY: demo test test-slow test-all test-native test-frameworks fuzz bench gpu
.PHONY: test-free-threaded bench-free-threaded lint format install clean
.PRECIOUS: .venv/%.group build/%/build.ninja

demo: install .venv/demo.group
	$(BIN)/python examples/embed.py

test: install .venv/test.group $(QUICK_NATIVE)
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: install .venv/test-all.group $(SLOW_NATIVE)
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-all: install .venv/test-all.group $(QUICK_NATIVE) $(SLOW_NATIVE)
	$(PYTEST) $(PYTEST_ARGS)

test-native: $(QUICK_NATIVE) $(SLOW_NATIVE)

# Builds and runs the C++ tests with one value of SANITIZER (see tests/native/CMakeLists.txt).
# `undefined` is UBSan alone, which is quick to build and to run.
native-%: build/%/build.ninja
	@echo "Compiling the C++ tests in build/$* (a minute or two the first time)."
	$(BIN)/cmake --build build/$*
	build/$*/native_tests $(ARGS)

test-frameworks: install .venv/frameworks.group
	$(PYTEST) tests/frameworks $(ARGS)

# Some packages that the tests import would turn the GIL on, but for PYTHON_GIL=0.
test-free-threaded: $(FREE_THREADED)/installed
	PYTHON_GIL=0 $(FREE_THREADED)/bin/python -m pytest $(PYTEST_OPTIONS) -m "not slow" \
	    $(if $(ARGS),,$(FREE_THREADED_TESTS)) $(PYTEST_ARGS)

# ASan can intercept C++ exceptions only if libstdc++ is preloaded with it. Leak detection is off
# because Python does not free everything at exit.
fuzz: .venv/test.group build/fuzz/build.ninja
	@echo "Compiling the extension with ASan and UBSan (a few minutes the first time)."
	$(BIN)/cmake --build build/fuzz
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0:handle_abort=1 UBSAN_OPTIONS=print_stacktrace=1 \
	    PYTHONMALLOC=malloc PYTHONPATH=python $(BIN)/python tests/fuzz/run.py build/fuzz $(ARGS)

bench: install .venv/bench.group .venv/simulators.group
	$(BIN)/python -m bench $(ARGS)

bench-free-threaded: $(FREE_THREADED)/installed
	$(FREE_THREADED)/bin/python -m bench free_threads

# With OFFLINE=1 nothing is downloaded, so $(PYTHON) must have the packages that docs/gpu.md lists.
ifdef OFFLINE
GPU_PYTHON := PYTHONPATH="$(CURDIR)/build/offline$(if $(PYTHONPATH),:$(PYTHONPATH))" $(PYTHON)
gpu: build/offline/installed
else
GPU_PYTHON := $(BIN)/python
gpu: install .venv/gpu.group
endif
gpu:
	$(GPU_PYTHON) -m pytest tests/gpu; tests=$$?; $(GPU_PYTHON) -m bench gpu && exit $$tests

lint: .venv/lint.group .venv/bench.group build/address/build.ninja
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	find csrc/core csrc/sparse -name '*.cc' | \
	    xargs -P "$$(nproc)" -n 1 $(BIN)/clang-tidy --quiet -p build/address

format: .venv/lint.group
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

install: .venv/installed

clean:
	rm -rf .venv build dist

.venv/created:
	@echo "Creating the virtual environment .venv (a few seconds)."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

# Installs one of the dependency groups in pyproject.toml.
INSTALL_TIME = $(if $(filter $*,build demo lint),under a minute,several minutes if PyTorch is missing)
.venv/%.group: pyproject.toml .venv/created
	@echo "Installing the '$*' dependencies ($(INSTALL_TIME))."
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

.venv/installed: $(NATIVE_SOURCES) .venv/build.group
	@echo "Compiling the C++ extension (two to five minutes, with no output until it ends)."
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable . \
	    -C build-dir=build/extension -C cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	touch $@

$(FREE_THREADED)/installed: $(NATIVE_SOURCES) pyproject.toml .venv/created
	@echo "Installing servecore on free-threaded Python 3.14 (several minutes the first time)."
	"$$(.ci/find-python 3.14t)" -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --no-compile --only-binary :all: \
	    --group free-threaded
	$(BIN)/python -m pip --python $(@D) install --quiet --no-build-isolation --editable . \
	    -C build-dir=$(@D)/extension -C cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	touch $@

build/offline/installed: $(NATIVE_SOURCES) $(shell find python -name '*.py')
	@echo "Compiling the C++ extension (two to five minutes, with no output until it ends)."
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
	    --target $(@D) . -C build-dir=build/offline-extension \
	    $(if $(XXHASH_INCLUDE_DIR),-C cmake.define.XXHASH_INCLUDE_DIR="$(abspath $(XXHASH_INCLUDE_DIR))")
	touch $@

build/fuzz/build.ninja: .venv/build.group
	$(BIN)/cmake -S . -B $(@D) -G Ninja -DSERVECORE_SANITIZE=ON --log-level=WARNING \
	    -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	    -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	touch $@

build/%/build.ninja: .venv/build.group
	$(BIN)/cmake -S tests/native -B build/$* -G Ninja -DSANITIZER=$* --log-level=WARNING \
	    -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	touch $@
