// A fixed-size table with each model's counters and the list of its entries. Models that do not fit
// share kOverflowSlot. A slot is never freed. Finding or adding a model takes no lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "core/base/reduce.h"
#include "core/store/entry_list.h"

namespace servecore {

struct Counters {
  // Added to atomically, with or without the lock. Most of the first three is counted in Readers.
  std::uint64_t hits;
  std::uint64_t misses;
  std::uint64_t saved_ns;
  std::uint64_t lookup_ns;
  std::uint64_t insert_ns;
  std::uint64_t rejected;
  std::uint64_t errors;

  // Changed under the lock, in the same transaction as what they count.
  std::uint64_t entries;
  std::uint64_t used_bytes;
  std::uint64_t inserts;
  std::uint64_t evictions;
  std::uint64_t expirations;

  // `other` may be changing meanwhile.
  Counters& operator+=(const Counters& other) {
    for (const auto field :
         {&Counters::hits, &Counters::misses, &Counters::saved_ns, &Counters::lookup_ns,
          &Counters::insert_ns, &Counters::entries, &Counters::used_bytes, &Counters::inserts,
          &Counters::rejected, &Counters::evictions, &Counters::expirations, &Counters::errors}) {
      this->*field += load(other.*field);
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
    std::atomic<std::uint64_t> owner;  // the model's NameId plus one, or zero if the slot is free
  };

  static constexpr std::size_t slots_for(std::size_t region_bytes) {
    return std::clamp<std::size_t>(region_bytes >> 14U, 16, 4096);
  }

  explicit ModelStatsTable(std::span<Slot> slots) : slots_(slots) {}

  Slot& operator[](std::uint16_t slot) const { return slots_[slot]; }
  [[nodiscard]] std::span<Slot> all() const { return slots_; }

  // The model's slot, or nullopt if it has not been seen.
  [[nodiscard]] std::optional<std::uint16_t> find(NameId name) const {
    const std::uint16_t slot = probe(name);
    const bool found = slot == kOverflowSlot || slots_[slot].owner == owner_for(name);
    return found ? std::optional(slot) : std::nullopt;
  }

  std::uint16_t find_or_add(NameId name) {
    while (true) {
      if (const std::optional<std::uint16_t> slot = find(name)) return *slot;
      std::uint64_t free = 0;
      slots_[probe(name)].owner.compare_exchange_strong(free, owner_for(name));
    }
  }

 private:
  static constexpr std::size_t kMaxProbes = 64;

  static std::uint64_t owner_for(NameId name) { return std::uint64_t{name} + 1; }

  // The slot that has this name, or else the slot that the name would be given.
  [[nodiscard]] std::uint16_t probe(NameId name) const {
    const std::size_t own_slots = slots_.size() - 1;
    std::size_t slot = reduce(name, own_slots);
    for (std::size_t probes = 0; probes < kMaxProbes; ++probes) {
      slot = slot == own_slots ? 1 : slot + 1;
      const std::uint64_t owner = slots_[slot].owner;
      if (owner == 0 || owner == owner_for(name)) return static_cast<std::uint16_t>(slot);
    }
    return kOverflowSlot;
  }

  std::span<Slot> slots_;
};

}  // namespace servecore
