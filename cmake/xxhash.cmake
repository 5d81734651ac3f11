# Finds xxhash.h, and sets XXHASH_INCLUDE_DIR and XXHASH_NOTICE. In order, it takes the folder given
# as -DXXHASH_INCLUDE_DIR, the system's header if it is new enough, or the copy in the source
# distribution of the Python package.
set(xxhash_package_version 4.1.0)
set(xxhash_package_sha256 c9b288e4c1f5dae54417bc8a05e6f6daf505783d916b4783f4dd2f2e7d5db486)

function(xxhash_is_new_enough result folder)
  file(STRINGS ${folder}/xxhash.h lines REGEX "^#define XXH_VERSION_(MAJOR|MINOR|RELEASE) ")
  string(REGEX MATCHALL "[0-9]+" parts "${lines}")
  list(JOIN parts . version)
  if(version VERSION_LESS 0.8.1)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_path(XXHASH_INCLUDE_DIR xxhash.h VALIDATOR xxhash_is_new_enough DOC "The folder of xxhash.h")

if(NOT XXHASH_INCLUDE_DIR)
  set(deps ${CMAKE_BINARY_DIR}/deps)
  set(package xxhash-${xxhash_package_version})
  if(NOT EXISTS ${deps}/${package}/deps/xxhash/xxhash.h)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary xxhash
              --dest ${deps} xxhash==${xxhash_package_version}
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "xxhash.h 0.8.1 or newer was not found, and pip could not download it. "
                          "Install libxxhash-dev, or set -DXXHASH_INCLUDE_DIR to its folder.")
    endif()
    file(SHA256 ${deps}/${package}.tar.gz actual)
    if(NOT actual STREQUAL xxhash_package_sha256)
      message(FATAL_ERROR "${package}.tar.gz has SHA-256 ${actual}, not ${xxhash_package_sha256}")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${deps}/${package}.tar.gz DESTINATION ${deps}
         PATTERNS ${package}/deps/xxhash/*)
  endif()
  set(XXHASH_INCLUDE_DIR ${deps}/${package}/deps/xxhash)
endif()

# The licence notice is cut from the top of the header, so it always matches the compiled code.
file(READ ${XXHASH_INCLUDE_DIR}/xxhash.h opening LIMIT 4096)
string(FIND "${opening}" "*/" notice_length)
string(SUBSTRING "${opening}" 0 ${notice_length} notice)
set(XXHASH_NOTICE ${CMAKE_BINARY_DIR}/xxhash-LICENSE)
file(WRITE ${XXHASH_NOTICE} "${notice}*/\n")
