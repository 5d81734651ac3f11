cmake_minimum_required(VERSION 3.26...4.4)
project(servecore LANGUAGES CXX)

option(SERVECORE_SANITIZE "Build with ASan and UBSan; Python must then preload libasan" OFF)
if(SERVECORE_SANITIZE)
  # Unoptimised, so that no memory access is removed before it is checked.
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
                      -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
else()
  # A small hit passes through most of the source files, so inlining across them matters.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
endif()

include(cmake/core.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(pybind11 CONFIG REQUIRED)

# The bindings compile as one unit, so that pybind11 is parsed once for all of them. module.cc
# must come first, because it defines NumPy's table of functions.
file(GLOB bind_sources CONFIGURE_DEPENDS csrc/bind/*/*.cc)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cc)
pybind11_add_module(_core NO_EXTRAS csrc/bind/module.cc ${bind_sources} ${cuda_sources})
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE servecore_core Python::NumPy)

# The kernels ship as text, for NVRTC to compile on the machine that has the GPU.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/cuda/kernels.cu)
file(READ csrc/cuda/kernels.cu kernels)
file(CONFIGURE OUTPUT generated/kernels.inc CONTENT [[R"kernels(@kernels@)kernels"]] @ONLY)
target_include_directories(_core PRIVATE ${CMAKE_BINARY_DIR}/generated)

install(TARGETS _core DESTINATION servecore)
install(FILES ${XXHASH_NOTICE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
