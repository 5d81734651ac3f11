cmake_minimum_required(VERSION 3.26...4.4)
project(servecore LANGUAGES CXX)

# A small hit crosses most of the source files, and inlining across them counts.
include(CheckIPOSupported)
check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)

include(cmake/core.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(pybind11 CONFIG REQUIRED)

# The bindings compile as one unit, so that pybind11 is parsed once for all of them.
file(GLOB bind_sources CONFIGURE_DEPENDS csrc/bind/*.cc)
pybind11_add_module(_core NO_EXTRAS ${bind_sources})
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(csrc/bind/module.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_core PRIVATE servecore_core Python::NumPy)

install(TARGETS _core DESTINATION servecore)
install(FILES ${XXHASH_NOTICE} DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
