#include "cuda/device.h"

#include <algorithm>
#include <bit>
#include <map>
#include <string>

namespace servecore::cuda {
namespace {

constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
constexpr unsigned kThreadsPerBlock = 256;
constexpr unsigned kEventDisableTiming = 2;
constexpr std::size_t kMinScratchBytes = std::size_t{16} << 10U;

// What the Device::Current scopes of this thread have done.
thread_local const Device* current_device = nullptr;
thread_local bool is_relaxed = false;

void refuse_fork() {
  if (is_forked()) throw Error("CUDA cannot be used after a fork; start workers with spawn");
}

}  // namespace

Device::Current::Current(const Device& device, Use use) : outer_(current_device) {
  refuse_fork();
  pushed_ = outer_ == nullptr ? !device.is_threads_context() : outer_ != &device;
  if (pushed_) CUDA_CHECK(cuCtxPushCurrent, device.context_);
  current_device = &device;
  if (use == Use::kQueueOnly || is_relaxed) return;
  is_relaxed = relaxed_ = driver.cuThreadExchangeStreamCaptureMode(&capture_mode_) == kSuccess;
}

Device::Current::~Current() {
  if (relaxed_) {
    driver.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    is_relaxed = false;
  }
  current_device = outer_;
  Handle popped = nullptr;
  if (pushed_) driver.cuCtxPopCurrent(&popped);
}

// A thread with no context keeps device 0's, as it would after any call to the CUDA runtime.
// Keeping another would change the device that its libraries use.
bool Device::is_threads_context() const {
  Handle found = nullptr;
  if (driver.cuCtxGetCurrent(&found) != kSuccess) return false;
  if (found == nullptr && ordinal_ == 0) return driver.cuCtxSetCurrent(context_) == kSuccess;
  return found == context_;
}

Device& Device::get(int ordinal) {
  refuse_fork();
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Device*>;
  const std::scoped_lock lock(mutex);
  Device*& device = devices[ordinal];
  if (device == nullptr) device = new Device(ordinal);
  return *device;
}

Device::Device(int ordinal) : ordinal_(ordinal) {
  int count = 0;
  CUDA_CHECK(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count) {
    throw Error("there is no device cuda:" + std::to_string(ordinal) + "; cuDeviceGetCount found " +
                std::to_string(count));
  }
  CUDA_CHECK(cuDeviceGet, &id_, ordinal);
  CUDA_CHECK(cuDevicePrimaryCtxRetain, &context_, id_);
}

std::pair<int, int> Device::compute_capability() const {
  std::pair<int, int> capability;
  CUDA_CHECK(cuDeviceGetAttribute, &capability.first, kComputeCapabilityMajor, id_);
  CUDA_CHECK(cuDeviceGetAttribute, &capability.second, kComputeCapabilityMinor, id_);
  return capability;
}

void Device::load_kernels(Bytes cubin) {
  const Current current(*this);
  const std::scoped_lock lock(mutex_);
  if (has_kernels()) return;
  Handle module = nullptr;
  CUDA_CHECK(cuModuleLoadData, &module, cubin.data());
  CUDA_CHECK(cuModuleGetFunction, &hash_leaves_, module, "hash_leaves");
  CUDA_CHECK(cuModuleGetFunction, &copy_pieces_, module, "copy_pieces");
  has_kernels_.store(true, std::memory_order_release);
}

void Device::launch(Kernel kernel, std::size_t blocks, Handle stream, void** arguments) const {
  CUDA_CHECK(cuLaunchKernel, kernel == Kernel::kHashLeaves ? hash_leaves_ : copy_pieces_,
             static_cast<unsigned>(blocks), 1, 1, kThreadsPerBlock, 1, 1, 0, stream, arguments,
             nullptr);
}

// Scratch is reused and never freed, because freeing pinned memory waits for the whole device.
Scratch Device::scratch(std::size_t size) {
  size = std::bit_ceil(std::max(size, kMinScratchBytes));
  std::byte* memory = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    const auto idle = std::ranges::find(idle_scratch_, size, [](auto& one) { return one.second; });
    if (idle != idle_scratch_.end()) {
      memory = idle->first;
      idle_scratch_.erase(idle);
    }
  }
  if (memory == nullptr) {
    const Current current(*this);
    CUDA_CHECK(cuMemHostAlloc, &memory, size, kPortableAndMapped);
  }
  return {memory, {.device = this, .size = size}};
}

void ScratchDeleter::operator()(std::byte* memory) const {
  if (is_forked()) return;
  const std::scoped_lock lock(device->mutex_);
  device->idle_scratch_.emplace_back(memory, size);
}

Event Device::event() {
  Handle event = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    if (!idle_events_.empty()) {
      event = idle_events_.back();
      idle_events_.pop_back();
    }
  }
  if (event == nullptr) {
    const Current current(*this);
    CUDA_CHECK(cuEventCreate, &event, kEventDisableTiming);
  }
  return {event, {.device = this}};
}

void EventDeleter::operator()(Handle event) const {
  if (is_forked()) return;
  const std::scoped_lock lock(device->mutex_);
  device->idle_events_.push_back(event);
}

void Stream::refuse_capture() const {
  constexpr Result kWouldJoinCapture = 906;  // the legacy stream, while another is capturing
  int status = 0;
  const Result result = driver.cuStreamIsCapturing(handle, &status);
  if (result != kWouldJoinCapture) check(result, "cuStreamIsCapturing");
  if (result == kWouldJoinCapture || status != 0) {
    throw Error(
        "the cache cannot be used during CUDA graph capture (cuStreamIsCapturing), since a "
        "replay would not look anything up. Call it outside the captured code.");
  }
}

}  // namespace servecore::cuda
