// This process's way into a ledger: its lock, and whose the pins are.
//
// A private ledger has a plain mutex, and its pins belong to threads. A shared one has a robust
// mutex, and its pins belong to members. Entering a shared ledger may fail, since a process that is
// stopped while it holds the lock must not stop the others.
//
// A forked child gets pins of its own for the views that it inherits. If the lock or the pins
// cannot be had, both processes retire the member that has them: each keeps it alive, and gives
// back none of its views' pins, until it has dropped all of those views. Then the member is dead.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "core/shared/process_slot.h"
#include "core/store/state.h"

namespace servecore {

// Thrown by the operations that must not seem to succeed.
struct Stalled : std::runtime_error {
  Stalled()
      : runtime_error(
            "the shared cache's lock was not free for 2 s: a process that holds it may be "
            "stopped") {}
};

// What a pin needs to be given back.
struct Ticket {
  Ref entry = kNone;
  std::uint32_t slot = 0;
  std::uint32_t generation = 0;  // an older one means that there has been a fork since
  bool lent = false;
};

class Gate {
 public:
  enum class Patience : std::uint8_t {
    kBrief,  // one short wait, and then none until the lock has been had again
    kLong,
  };

  // `segment_fd` is -1 for a private ledger. It must outlive the gate.
  Gate(Ledger& ledger, int segment_fd);
  ~Gate();
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;

  [[nodiscard]] bool is_shared() const { return segment_fd_ >= 0; }

  // Returns whether the lock is now held.
  bool enter(Patience patience) {
    if (is_shared()) return enter_shared(patience);
    pthread_mutex_lock(mutex_);
    return true;
  }
  void leave() { pthread_mutex_unlock(mutex_); }

  // These require the lock.
  Ticket pin(Ref entry, bool lent) {
    const PinTable::Holder who = is_shared() ? member_holder_ : (lent ? 0 : this_thread());
    return {entry, ledger_->pin(entry, who | (lent ? PinTable::kLent : 0)), generation_, lent};
  }
  void unpin(const Ticket& ticket) {
    if (ticket.generation != generation_) [[unlikely]]
      return unpin_older(ticket);
    ledger_->unpin(ticket.slot);
  }
  bool can_lend() { return ledger_->pins().can_lend() || can_lend_after_burial(); }
  // Gives back the pins of members that have died. Returns whether there were any.
  bool bury_dead();

  // For when the lock cannot be had. The pin is given back at the next entry.
  void unpin_later(const Ticket& ticket);

  // Marks that say "this process is computing that", and that end with it. They need no lock.
  bool claim(std::uint64_t id);
  void unclaim(std::uint64_t id);
  bool is_claimed_elsewhere(std::uint64_t id);

  // Around fork(), in this order, on the thread that forks.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  using Inherited = std::unordered_multimap<Ref, std::uint32_t>;  // an entry's slots

  // How many tickets this process has for a member's pins.
  struct Retired {
    Member member;
    std::size_t views = 0;
    std::size_t others = 0;
  };

  // Even, and the same in a forked child as in the thread that forked.
  static PinTable::Holder this_thread() { return static_cast<PinTable::Holder>(pthread_self()); }
  static PinTable::Holder holder_of(const Member& member) {
    return (PinTable::Holder{member.number} + 1) << 1U;
  }

  bool enter_shared(Patience patience);
  int wait_for_lock(Patience patience);
  bool catch_up();
  std::optional<Member> join();
  void retire();
  void unpin_older(const Ticket& ticket);
  bool can_lend_after_burial();
  bool lend_to_child();
  const ByteLocks& claims();

  Ledger* ledger_;
  pthread_mutex_t* mutex_;
  int segment_fd_;

  // Guarded by the ledger's lock.
  PinTable::Holder member_holder_ = 0;
  std::uint32_t generation_ = 0;
  std::uint32_t first_generation_ = 0;  // earlier tickets were made by an ancestor
  std::uint64_t next_burial_ns_ = 0;

  std::atomic<bool> stalled_ = false;
  std::atomic<bool> behind_ = true;  // there is joining or unpinning to do at the next entry

  // Guarded by local_, which is taken after the ledger's lock and held across a fork.
  std::mutex local_;
  std::optional<Member> member_;
  ByteLocks claims_;
  std::vector<Ticket> deferred_;
  Inherited inherited_;
  bool must_retire_ = false;
  std::map<std::uint32_t, Retired> retired_;  // by the last generation that each served
  std::optional<Member> child_;
  Inherited child_inherits_;
};

class Lock {
 public:
  explicit Lock(Gate& gate, Gate::Patience patience = Gate::Patience::kBrief)
      : gate_(&gate), held_(gate.enter(patience)) {}
  ~Lock() { unlock(); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  explicit operator bool() const { return held_; }

  void unlock() {
    if (held_) gate_->leave();
    held_ = false;
  }
  [[nodiscard]] bool lock() { return held_ = gate_->enter(Gate::Patience::kBrief); }

 private:
  Gate* gate_;
  bool held_;
};

class RequiredLock : public Lock {
 public:
  explicit RequiredLock(Gate& gate) : Lock(gate, Gate::Patience::kLong) {
    if (!*this) throw Stalled();
  }
};

}  // namespace servecore
