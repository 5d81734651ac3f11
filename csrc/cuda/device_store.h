// A Store that can also hold device tensors. It keeps their data in an arena on one device, if it
// has one, and otherwise in its host region. A store with no arena and no device tensors never
// calls CUDA.
//
// A shared region is page-locked when the first device tensor arrives. A private one never is,
// because fork() copies private page-locked memory at once. Its copies are staged instead.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "core/store.h"
#include "cuda/transfer.h"

namespace servecore::cuda {

class DeviceStore : public Store {
 public:
  // With a device, `bytes` is the arena's size, and the region is host_bytes_for(bytes).
  DeviceStore(std::size_t bytes, const Secret& secret, Device* device, Segment segment,
              const PolicyType& policy);
  ~DeviceStore();

  // The region's size for an arena. An eighth of `arena_bytes` is for the arena's tags, and the
  // rest is for the host part of the entries.
  static constexpr std::size_t host_bytes_for(std::size_t arena_bytes) {
    return (arena_bytes / 4) + (std::size_t{16} << 20U);
  }

  [[nodiscard]] bool has_arena() const { return arena_ != nullptr; }

  // Returns where device tensors' data is stored. Page-locks a shared region first.
  Location prepare(const Device& device);
  [[nodiscard]] Location location() const { return location_.load(std::memory_order_acquire); }

  // An entry's block of the arena, which the CPU must not touch.
  [[nodiscard]] std::span<std::byte> arena_block(const Pin& pin);

  // Keeps the pins until the fence has passed, because asynchronous copies are still reading their
  // entries.
  void keep_until(Fence fence, std::vector<Pin> pins);

  [[nodiscard]] bool has_readers() const { return reader_count_.load() != 0; }

  // Releases the pins whose copies have finished. With `wait`, first waits for all the copies.
  void reap(bool wait = false);

  // Reaps, unless that was done since the last keep_until(), so that a hit asks the driver once.
  void reap_if_due() {
    if (is_reap_due_.load(std::memory_order_relaxed)) reap();
  }

 private:
  struct Reader {
    Reader(std::vector<Pin> held, Fence until) : pins(std::move(held)), fence(std::move(until)) {}

    std::vector<Pin> pins;
    Fence fence;  // declared last, so that it waits before the pins are released
  };

  void release_finished();  // requires: mutex_

  const Device* device_;  // the arena's device, or the one that page-locked the region
  std::byte* arena_ = nullptr;
  std::atomic<Location> location_ = kPageableHost;
  std::once_flag page_locking_;
  bool page_locked_ = false;

  std::mutex mutex_;
  std::list<std::shared_ptr<Reader>> readers_;  // oldest first
  std::size_t readers_scratch_ = 0;             // in bytes
  std::atomic<std::size_t> reader_count_ = 0;
  std::atomic<bool> is_reap_due_ = false;
};

}  // namespace servecore::cuda
