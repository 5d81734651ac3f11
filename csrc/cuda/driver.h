// The CUDA driver, as a table of functions that is filled at run time. Nothing links to CUDA, so
// one build serves machines with and without it. The signatures are those of ABI version 12.0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace servecore::cuda {

using Result = int;
using Handle = void*;  // a context, module, function, stream or event

inline constexpr Result kSuccess = 0;
inline constexpr Result kNotReady = 600;

// Device addresses are 64-bit integers to CUDA. We pass pointers, which the ABI treats alike.
#define SERVECORE_CUDA_FUNCTIONS(F)                                                               \
  F(cuInit, unsigned)                                                                             \
  F(cuGetErrorName, Result, const char**)                                                         \
  F(cuDeviceGetCount, int*)                                                                       \
  F(cuDeviceGet, int*, int)                                                                       \
  F(cuDeviceGetAttribute, int*, int, int)                                                         \
  F(cuDevicePrimaryCtxRetain, Handle*, int)                                                       \
  F(cuCtxGetCurrent, Handle*)                                                                     \
  F(cuCtxSetCurrent, Handle)                                                                      \
  F(cuCtxPushCurrent, Handle)                                                                     \
  F(cuCtxPopCurrent, Handle*)                                                                     \
  F(cuThreadExchangeStreamCaptureMode, int*)                                                      \
  F(cuModuleLoadData, Handle*, const void*)                                                       \
  F(cuModuleGetFunction, Handle*, Handle, const char*)                                            \
  F(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)                                                                       \
  F(cuMemAlloc, std::byte**, std::size_t)                                                         \
  F(cuMemFree, std::byte*)                                                                        \
  F(cuMemHostAlloc, std::byte**, std::size_t, unsigned)                                           \
  F(cuMemHostRegister, std::byte*, std::size_t, unsigned)                                         \
  F(cuMemHostUnregister, std::byte*)                                                              \
  F(cuMemHostGetDevicePointer, std::byte**, std::byte*, unsigned)                                 \
  F(cuMemcpyAsync, std::byte*, const std::byte*, std::size_t, Handle)                             \
  F(cuMemcpyPeerAsync, std::byte*, Handle, const std::byte*, Handle, std::size_t, Handle)         \
  F(cuStreamIsCapturing, Handle, int*)                                                            \
  F(cuStreamSynchronize, Handle)                                                                  \
  F(cuEventCreate, Handle*, unsigned)                                                             \
  F(cuEventRecord, Handle, Handle)                                                                \
  F(cuEventQuery, Handle)                                                                         \
  F(cuEventSynchronize, Handle)

struct Driver {
#define SERVECORE_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  SERVECORE_CUDA_FUNCTIONS(SERVECORE_DECLARE)
#undef SERVECORE_DECLARE
};

inline Driver driver;

// For both cuMemHostAlloc and cuMemHostRegister.
inline constexpr unsigned kPortableAndMapped = 3;

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};

std::span<const char* const> function_names();

// Takes the addresses of function_names(), and initialises the driver, unless that is done already.
void install(std::span<const std::uintptr_t> addresses);
bool is_installed();

// Whether this process was forked after the driver was installed. If so, it must not call CUDA.
bool is_forked();

// Throws an Error that names the call, unless it succeeded.
void check(Result result, const char* call);

#define CUDA_CHECK(name, ...) ::servecore::cuda::check(driver.name(__VA_ARGS__), #name)

}  // namespace servecore::cuda
