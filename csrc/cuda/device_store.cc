#include "cuda/device_store.h"

#include <algorithm>
#include <string>

namespace servecore::cuda {
namespace {

constexpr std::size_t kMaxReaders = 1024;
constexpr std::size_t kMaxReadersScratch = std::size_t{64} << 20U;

}  // namespace

DeviceStore::DeviceStore(std::size_t bytes, const Secret& secret, Device* device, Segment segment,
                         const PolicyType& policy)
    : Store(device == nullptr ? bytes : host_bytes_for(bytes), secret,
            device == nullptr ? 0 : bytes, segment, policy),
      device_(device) {
  if (device == nullptr) return;
  const Device::Current current(*device);
  const std::string call = "cuMemAlloc of " + std::to_string(bytes) +
                           " bytes for the cache on cuda:" + std::to_string(device->ordinal());
  check(driver.cuMemAlloc(&arena_, bytes), call.c_str());
  location_ = device->ordinal();
}

DeviceStore::~DeviceStore() {
  if (is_forked()) {
    new std::list(std::move(readers_));  // NOLINT: leaked; the parent may have been changing it
    return;
  }
  readers_.clear();
  if (arena_ == nullptr && !page_locked_) return;
  try {
    const Device::Current current(*device_);
    if (arena_ != nullptr) driver.cuMemFree(arena_);
    if (page_locked_) driver.cuMemHostUnregister(region().data());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down
  }
}

Location DeviceStore::prepare(const Device& device) {
  if (has_arena() || region().fd() < 0) return location();
  const Device::Current current(device);
  std::call_once(page_locking_, [&] {
    // If the system will not page-lock this much, the copies are staged.
    std::byte* start = region().data();
    page_locked_ = driver.cuMemHostRegister(start, region().size(), kPortableAndMapped) == kSuccess;
    device_ = &device;
    std::byte* mapped = nullptr;
    if (page_locked_ && driver.cuMemHostGetDevicePointer(&mapped, start, 0) == kSuccess &&
        mapped == start) {
      location_.store(kMappedHost, std::memory_order_release);
    }
  });
  return location();
}

std::span<std::byte> DeviceStore::arena_block(const Pin& pin) {
  const ArenaBlock block = arena_block_of(pin);
  return {arena_ + block.offset, block.size};
}

void DeviceStore::keep_until(Fence fence, std::vector<Pin> pins) {
  if (fence.empty()) return;
  const auto reader = std::make_shared<Reader>(std::move(pins), std::move(fence));
  std::unique_lock lock(mutex_);
  readers_.push_back(reader);
  reader_count_ = readers_.size();
  readers_scratch_ += reader->fence.scratch_bytes();
  is_reap_due_.store(true, std::memory_order_relaxed);
  // The oldest readers that exceed the limits. Later ones are left to the threads that add them.
  std::vector<std::shared_ptr<Reader>> excess;
  std::size_t scratch = readers_scratch_;
  for (const auto& oldest : readers_) {
    if (readers_.size() - excess.size() <= kMaxReaders && scratch <= kMaxReadersScratch) break;
    scratch -= oldest->fence.scratch_bytes();
    excess.push_back(oldest);
  }
  lock.unlock();
  for (const auto& oldest : excess) oldest->fence.wait();
  if (!excess.empty()) reap();
}

void DeviceStore::reap(bool wait) {
  if (!has_readers() || is_forked()) return;
  std::unique_lock lock(mutex_);
  if (wait) {
    // The readers stay in the list during the wait, so that another put that needs their memory
    // waits for them too.
    const std::vector<std::shared_ptr<Reader>> pending(readers_.begin(), readers_.end());
    lock.unlock();
    for (const auto& reader : pending) reader->fence.wait();
    lock.lock();
  }
  is_reap_due_.store(false, std::memory_order_relaxed);
  if (!readers_.empty()) readers_.front()->fence.device().try_to([&] { release_finished(); });
}

// A stream's fences pass in order, so only its first unfinished one is queried, and the search ends
// after a few that have not passed.
void DeviceStore::release_finished() {
  constexpr std::size_t kMaxUnfinished = 8;
  std::vector<const Fence*> unfinished;
  for (auto reader = readers_.begin();
       reader != readers_.end() && unfinished.size() < kMaxUnfinished;) {
    Fence& fence = (*reader)->fence;
    const auto is_ahead = [&](const Fence* other) { return fence.has_streams_of(*other); };
    if (std::ranges::none_of(unfinished, is_ahead) && fence.passed()) {
      readers_scratch_ -= fence.scratch_bytes();
      (*reader)->pins.clear();
      reader = readers_.erase(reader);
    } else {
      unfinished.push_back(&fence);
      ++reader;
    }
  }
  reader_count_ = readers_.size();
}

}  // namespace servecore::cuda
