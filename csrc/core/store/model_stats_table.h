// A fixed-size table with each model's counters and the list of its entries. Models that do not fit
// share kOverflowSlot. A slot is never freed. Nothing here locks.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "core/base/reduce.h"
#include "core/store/entry_list.h"

namespace servecore {

struct Counters {
  std::uint64_t hits;
  std::uint64_t misses;
  std::uint64_t saved_ns;
  std::uint64_t lookup_ns;
  std::uint64_t insert_ns;
  std::uint64_t entries;
  std::uint64_t used_bytes;
  std::uint64_t inserts;
  std::uint64_t rejected;
  std::uint64_t evictions;
  std::uint64_t expirations;
  std::uint64_t errors;

  Counters& operator+=(const Counters& other) {
    for (const auto field :
         {&Counters::hits, &Counters::misses, &Counters::saved_ns, &Counters::lookup_ns,
          &Counters::insert_ns, &Counters::entries, &Counters::used_bytes, &Counters::inserts,
          &Counters::rejected, &Counters::evictions, &Counters::expirations, &Counters::errors}) {
      this->*field += other.*field;
    }
    return *this;
  }
};

class ModelStatsTable {
 public:
  static constexpr std::uint16_t kOverflowSlot = 0;

  struct alignas(kGranule) Slot {
    Counters counters;
    ListEnds entries;
    NameId name;
    bool taken;
    // Misses and rejected puts that were caused by a lock timeout, and so counted without the lock.
    std::atomic<std::uint64_t> stalled_misses;
    std::atomic<std::uint64_t> stalled_puts;

    [[nodiscard]] Counters total() const {
      Counters sum = counters;
      sum.misses += stalled_misses;
      sum.rejected += stalled_puts;
      return sum;
    }
  };

  explicit ModelStatsTable(std::span<Slot> slots) : slots_(slots) {}

  Slot& operator[](std::uint16_t slot) const { return slots_[slot]; }
  [[nodiscard]] std::span<Slot> all() const { return slots_; }

  // The model's slot, or nullopt if it has not been seen.
  [[nodiscard]] std::optional<std::uint16_t> find(NameId name) const {
    const std::uint16_t slot = probe(name);
    return slot == kOverflowSlot || slots_[slot].taken ? std::optional(slot) : std::nullopt;
  }

  std::uint16_t find_or_add(NameId name) {
    const std::uint16_t slot = probe(name);
    slots_[slot].name = name;
    std::atomic_signal_fence(std::memory_order_seq_cst);  // if killed here, it is not yet taken
    slots_[slot].taken = true;
    return slot;
  }

 private:
  static constexpr std::size_t kMaxProbes = 64;

  // The slot that has this name, or else the slot that the name would be given.
  [[nodiscard]] std::uint16_t probe(NameId name) const {
    const std::size_t own_slots = slots_.size() - 1;
    std::size_t slot = reduce(name, own_slots);
    for (std::size_t probes = 0; probes < kMaxProbes; ++probes) {
      slot = slot == own_slots ? 1 : slot + 1;
      if (!slots_[slot].taken || slots_[slot].name == name) return static_cast<std::uint16_t>(slot);
    }
    return kOverflowSlot;
  }

  std::span<Slot> slots_;
};

}  // namespace servecore
