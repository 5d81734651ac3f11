# Builds the core's tests under one sanitizer: -DSANITIZER=address (with UBSan) or thread.
# With -DSANITIZER=none it builds the kill tests instead, optimised as the extension is, because
# what a kill leaves behind depends on the order in which the compiler puts the stores.
cmake_minimum_required(VERSION 3.26...4.4)
project(servecore_native_tests LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
if(SANITIZER STREQUAL "address")
  set(SANITIZER address,undefined)
endif()
if(SANITIZER STREQUAL "none")
  set(CMAKE_BUILD_TYPE Release)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  file(GLOB test_sources CONFIGURE_DEPENDS kills/*.cc)
else()
  add_compile_options(-O1 -g1 -fsanitize=${SANITIZER} -fno-sanitize-recover=all
                      -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SANITIZER})
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS core/*.cc sparse/*.cc)
endif()

include(../../cmake/core.cmake)

add_executable(native_tests main.cc ${test_sources})
target_include_directories(native_tests PRIVATE .)
target_link_libraries(native_tests PRIVATE servecore_core)
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON)
