// This process's membership of a store: which pins belong to it.
//
// In a private store, a pin is recorded under the thread that took it. In a shared store, it is
// recorded under the process's ProcessSlot, so that other processes can release it if this one
// dies.
//
// After fork(), parent and child both use the borrowed views that existed before it. Normally the
// parent gives the child a slot of its own, with a second pin for each view. If that fails, because
// the store's lock timed out or no pin or slot is free, both processes retire the old slot and join
// under new ones. Each keeps the retired slot locked, and leaves its views' pins in place, until it
// has dropped all of those views. Once both have, the slot looks dead and its pins are reclaimed.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/shared/process_slot.h"
#include "core/store/state.h"

namespace servecore {

// Identifies a pin, so that it can be released.
struct PinToken {
  Ref entry = kNone;
  std::uint32_t slot = 0;        // in the pin table
  std::uint32_t generation = 0;  // older than the Membership's if the pin predates a fork
  bool lent = false;
};

class Membership {
 public:
  // `segment_fd` is -1 for a private store. Otherwise it must stay open while this object lives.
  Membership(StoreState& state, int segment_fd)
      : state_(&state), segment_fd_(segment_fd), needs_catch_up_(is_shared()) {}

  [[nodiscard]] bool is_shared() const { return segment_fd_ >= 0; }

  // These four require the store's lock.
  PinToken pin(Ref entry, bool lent) {
    const PinTable::Holder holder = is_shared() ? holder_ : (lent ? 0 : this_thread());
    return {entry, state_->pin(entry, holder | (lent ? PinTable::kLent : 0)), generation_, lent};
  }
  StoreState::Holes unpin(const PinToken& token) {
    if (token.generation == generation_) [[likely]]
      return state_->unpin(token.slot);
    unpin_older(token);
    return {};
  }
  bool can_lend() { return state_->pins().can_lend() || can_lend_after_reclaim(); }
  // Releases the pins of processes that have died. Returns whether there were any.
  bool reclaim_dead_pins();

  // For a caller that could not take the store's lock. The next catch_up() releases the pin.
  void unpin_later(const PinToken& token);

  // Whether the next thread to take the store's lock must call catch_up().
  [[nodiscard]] bool needs_catch_up() const {
    return needs_catch_up_.load(std::memory_order_relaxed);
  }
  void request_catch_up() { needs_catch_up_ = true; }

  // Takes a process slot if this process has none, then releases deferred and dead processes' pins.
  // Returns false if there is no slot to take. Requires: the lock of a shared store.
  bool catch_up();

  // For ForkHandler. A private store's lock must be held across all three.
  void before_fork(bool has_store_lock);
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using InheritedPins = std::unordered_multimap<Ref, std::uint32_t>;  // entry to pin table slots

  // A retired slot, and how many of the pins recorded under it this process still uses.
  struct Retired {
    ProcessSlot slot;
    std::size_t views = 0;   // lent pins
    std::size_t others = 0;  // all other pins
  };

  // The value is even, and a forked child has the same one as the thread that forked.
  static PinTable::Holder this_thread() { return static_cast<PinTable::Holder>(pthread_self()); }
  static PinTable::Holder holder_of(const ProcessSlot& slot) {
    return (PinTable::Holder{slot.number} + 1) << 1U;
  }

  std::optional<ProcessSlot> join();
  void retire();
  void unpin_older(const PinToken& token);
  bool can_lend_after_reclaim();
  bool lend_to_child();

  StoreState* state_;
  int segment_fd_;

  // Guarded by the store's lock.
  PinTable::Holder holder_ = 0;
  std::uint32_t generation_ = 0;        // rises each time that this process's slot is replaced
  std::uint32_t first_generation_ = 0;  // tokens of earlier generations came from an ancestor
  std::uint64_t next_reclaim_ns_ = 0;

  std::atomic<bool> needs_catch_up_;

  // Guarded by mutex_, which is taken after the store's lock and is held across a fork.
  std::mutex mutex_;
  std::optional<ProcessSlot> slot_;
  std::vector<PinToken> deferred_;
  InheritedPins inherited_;
  bool must_retire_ = false;
  std::map<std::uint32_t, Retired> retired_;  // by the last generation that used each slot
  std::optional<ProcessSlot> child_slot_;     // set only during a fork, as is child_pins_
  InheritedPins child_pins_;
};

}  // namespace servecore
