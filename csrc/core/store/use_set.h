// The entries that were used since the last take(), so that the disk tier can keep those that only
// ever hit in memory. It belongs to one process, and takes no lock.
//
// It is only a hint. A use is lost if the set is nearly full, or if two threads race for a slot.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/base/atomic.h"
#include "core/hash/digest.h"

namespace servecore {

class UseSet {
 public:
  // An entry's id is the half of its digest that no epoch is mixed into.
  static std::uint64_t id_of(const Digest& digest) { return digest.high; }

  void add(const Digest& digest) {
    const std::uint64_t id = id_of(digest);
    for (std::size_t probe = 0; probe < kProbes; ++probe) {
      std::uint64_t& slot = slots_[(id + probe) % kSlots];
      const std::uint64_t held = load(slot, std::memory_order_relaxed);
      if (held == 0) store(slot, id, std::memory_order_relaxed);
      if (held == 0 || held == id) return;
    }
  }

  std::vector<std::uint64_t> take() {
    std::vector<std::uint64_t> ids;
    for (std::uint64_t& slot : slots_) {
      if (const std::uint64_t id = load(slot, std::memory_order_relaxed); id != 0) {
        ids.push_back(id);
        store(slot, 0, std::memory_order_relaxed);
      }
    }
    return ids;
  }

 private:
  static constexpr std::size_t kSlots = std::size_t{1} << 16U;
  static constexpr std::size_t kProbes = 4;

  std::vector<std::uint64_t> slots_ = std::vector<std::uint64_t>(kSlots);
};

}  // namespace servecore
