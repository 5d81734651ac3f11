#include "cuda/driver.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string>

namespace servecore::cuda {
namespace {

#define SERVECORE_NAME(name, ...) #name,
constexpr std::array kFunctionNames{SERVECORE_CUDA_FUNCTIONS(SERVECORE_NAME)};
#undef SERVECORE_NAME

std::mutex install_mutex;
std::atomic<bool> installed = false;
bool forked = false;

}  // namespace

std::span<const char* const> function_names() { return kFunctionNames; }

void install(std::span<const std::uintptr_t> addresses) {
  if (addresses.size() != kFunctionNames.size())
    throw Error("the CUDA driver's table is incomplete");
  const std::scoped_lock lock(install_mutex);
  if (installed) return;
  auto address = addresses.begin();
#define SERVECORE_ASSIGN(name, ...) \
  driver.name = reinterpret_cast<decltype(driver.name)>(*address++);
  SERVECORE_CUDA_FUNCTIONS(SERVECORE_ASSIGN)
#undef SERVECORE_ASSIGN
  CUDA_CHECK(cuInit, 0);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  installed = true;
}

bool is_installed() { return installed; }

bool is_forked() { return forked; }

void check(Result result, const char* call) {
  if (result == kSuccess) return;
  const char* name = nullptr;
  driver.cuGetErrorName(result, &name);
  constexpr Result kNotInitialized = 3;
  throw Error(std::string(call) + " failed with " + (name == nullptr ? "error" : name) + " (" +
              std::to_string(result) + ")" +
              (result == kNotInitialized ? ". CUDA cannot be used after a fork; use spawn." : ""));
}

}  // namespace servecore::cuda
