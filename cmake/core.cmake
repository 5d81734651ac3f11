# servecore_core: csrc/core and csrc/sparse, which need neither Python nor CUDA. The extension and
# the native tests both link to it.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -fno-plt)

include(${CMAKE_CURRENT_LIST_DIR}/xxhash.cmake)
find_package(Threads REQUIRED)

cmake_path(SET csrc NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../csrc)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS ${csrc}/core/*.cc ${csrc}/sparse/*.cc)
list(REMOVE_ITEM core_sources ${csrc}/core/hash/digest_path.cc)
add_library(servecore_core STATIC ${core_sources})
target_include_directories(servecore_core PUBLIC ${csrc})
target_link_libraries(servecore_core PUBLIC Threads::Threads)

# Link-time optimisation merges these files anyway, and one unit parses the standard headers once.
if(CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  set_target_properties(servecore_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

# Updates must give the same bits on every machine, so no multiply-add may be fused. Setting errno
# would keep sqrt from vectorizing. A file with options of its own stays out of the unity build.
set_source_files_properties(${csrc}/sparse/optimizer.cc PROPERTIES
                            COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno;-fno-lto")

# One build of the hash for each instruction set. digest.cc chooses among them at run time.
function(add_digest_path name symbol)
  add_library(digest_${name} OBJECT ${csrc}/core/hash/digest_path.cc)
  target_include_directories(digest_${name} PRIVATE ${csrc})
  target_include_directories(digest_${name} SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_compile_definitions(digest_${name} PRIVATE DIGEST_NAME="${name}" DIGEST_SYMBOL=${symbol})
  set_target_properties(digest_${name} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
  target_compile_options(digest_${name} PRIVATE ${ARGN})
  target_sources(servecore_core PRIVATE $<TARGET_OBJECTS:digest_${name}>)
endfunction()

add_digest_path(baseline kBaselineDigest)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_digest_path(avx2 kAvx2Digest -mavx2)
  add_digest_path(avx512 kAvx512Digest -mavx512f)
endif()
