// Records who holds each pin, so that the pins of a holder that has vanished can be given back,
// and so that placement can tell which parts of the heap cannot be freed. Nothing here locks.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <utility>

#include "core/memory/region.h"

namespace servecore {

class PinTable {
 public:
  // A thread or a member, as an even number, with kLent added for a view that may be kept for ever.
  using Holder = std::uint64_t;
  static constexpr Holder kLent = 1;

  // The holder is written last and cleared first. So whatever instruction a process is killed at,
  // a record with a holder names an allocated block, whose size is in its tag.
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

  PinTable(State& state, std::span<Record> records) : state_(&state), records_(records) {}

  [[nodiscard]] bool full() const { return state_->used == records_.size(); }

  // Views may be kept for ever, so they must leave records for copies to use.
  [[nodiscard]] bool can_lend(std::size_t count = 1) const {
    return state_->used + count + std::max<std::size_t>(64, records_.size() / 8) <= records_.size();
  }

  // Requires: !full().
  std::uint32_t add(Ref entry, Holder holder) {
    std::uint32_t slot = state_->first_unused;
    if (state_->used++ == state_->ever_used) {
      slot = state_->ever_used++;
    } else {
      state_->first_unused = records_[slot].next_unused;
    }
    records_[slot].entry = entry;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    records_[slot].holder = holder;
    return slot;
  }

  // Returns the entry that the record pinned.
  Ref remove(std::uint32_t slot) {
    const Ref entry = records_[slot].entry;
    records_[slot].holder = 0;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    records_[slot].entry = kNone;
    records_[slot].next_unused = state_->first_unused;
    state_->first_unused = slot;
    --state_->used;
    return entry;
  }

  // Derives all else from the holders, after a process died while changing the table.
  void rebuild() {
    state_->used = 0;
    for (std::uint32_t slot = state_->ever_used; slot-- > 0;) {
      if (records_[slot].holder != 0) {
        ++state_->used;
      } else {
        records_[slot].entry = kNone;
        records_[slot].next_unused = std::exchange(state_->first_unused, slot);
      }
    }
  }

  // Indexed by slot; includes unused records.
  [[nodiscard]] std::span<const Record> records() const {
    return records_.first(state_->ever_used);
  }

 private:
  State* state_;
  std::span<Record> records_;
};

}  // namespace servecore
