// A store that can hold device tensors: in an arena on one device, or else in its own region, which
// it page-locks when the first arrives. With no device tensor it never calls CUDA.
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
  DeviceStore(std::size_t bytes, const Secret& secret, Device* device, Segment segment);
  ~DeviceStore();

  // Half is for the arena's tags, and the rest for entries.
  static constexpr std::size_t host_bytes_for(std::size_t arena_bytes) {
    return (arena_bytes / 4) + (std::size_t{16} << 20U);
  }

  [[nodiscard]] bool has_arena() const { return arena_ != nullptr; }

  // Where entries' device bytes are. Page-locks the region first if that is where.
  Place prepare(const Device& device);
  [[nodiscard]] Place place() const { return place_.load(std::memory_order_acquire); }

  // An entry's block of the arena, which the CPU must not touch.
  [[nodiscard]] std::span<std::byte> arena_block(const Pin& pin);

  // Keeps the pins until the fence has passed, since copies are still reading their entries.
  void keep_until(Fence fence, std::vector<Pin> pins);

  [[nodiscard]] bool has_readers() const { return reader_count_.load() != 0; }

  // Releases the pins whose copies have finished; with `wait`, all of them.
  void reap(bool wait = false);

 private:
  struct Reader {
    Reader(std::vector<Pin> held, Fence until) : pins(std::move(held)), fence(std::move(until)) {}

    std::vector<Pin> pins;
    Fence fence;  // destroyed first, which waits
  };

  const Device* device_;  // the arena's, or the one that page-locked the region
  std::byte* arena_ = nullptr;
  std::atomic<Place> place_ = kPageableHost;
  std::once_flag page_locking_;
  bool page_locked_ = false;

  std::mutex mutex_;
  std::list<std::shared_ptr<Reader>> readers_;  // oldest first
  std::atomic<std::size_t> reader_count_ = 0;
};

}  // namespace servecore::cuda
