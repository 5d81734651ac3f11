// Records who holds each pin. A pin keeps an entry's memory from being reused while it is filled,
// or lent to a borrowed view. With these records, the pins of a dead process or a lost thread can
// be released, and eviction can tell which blocks it cannot free. Nothing here locks or commits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/memory/region.h"

namespace servecore {

class PinTable {
 public:
  // An even number that identifies a thread or a process. kLent is added for a lent pin: one that
  // backs a borrowed view, which the user may keep indefinitely.
  using Holder = std::uint64_t;
  static constexpr Holder kLent = 1;

  struct Record {
    Ref entry;  // kNone if the record is unused
    std::uint32_t next_unused;
    Holder holder;  // zero if the record is unused
  };

  // All zeros is an empty table.
  struct State {
    std::uint32_t used;
    std::uint32_t ever_used;  // records past this many have never been touched
    std::uint32_t first_unused;
  };

  PinTable(Base base, State& state, std::span<Record> records)
      : base_(base), state_(&state), records_(records) {}

  [[nodiscard]] bool full() const { return state_->used == records_.size(); }

  // Whether `count` more pins may be lent. Lent pins may never be released, so some records are
  // reserved for the short-lived pins of puts.
  [[nodiscard]] bool can_lend(std::size_t count = 1) const {
    return state_->used + count + std::max<std::size_t>(64, records_.size() / 8) <= records_.size();
  }

  // Requires: !full().
  std::uint32_t add(Ref entry, Holder holder) {
    std::uint32_t slot = state_->first_unused;
    if (state_->used == state_->ever_used) {
      slot = state_->ever_used;
      base_.add(state_->ever_used, 1);
    } else {
      base_.set(state_->first_unused, records_[slot].next_unused);
    }
    base_.add(state_->used, 1);
    base_.set(records_[slot].entry, entry);
    base_.set(records_[slot].holder, holder);
    return slot;
  }

  // Returns the entry that the record pinned.
  Ref remove(std::uint32_t slot) {
    const Ref entry = records_[slot].entry;
    base_.set(records_[slot].holder, 0);
    base_.set(records_[slot].entry, kNone);
    base_.set(records_[slot].next_unused, state_->first_unused);
    base_.set(state_->first_unused, slot);
    base_.add(state_->used, -1);
    return entry;
  }

  // Indexed by slot; includes unused records.
  [[nodiscard]] std::span<const Record> records() const {
    return records_.first(state_->ever_used);
  }

 private:
  Base base_;
  State* state_;
  std::span<Record> records_;
};

}  // namespace servecore
