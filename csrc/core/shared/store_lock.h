// The lock that writers take to change a store's bookkeeping. A copying hit never waits for it.
//
// It is a futex word in the store's header:
//
//   | someone may be asleep (1 bit) | zero, kOwnerDied or the holder's owner number plus one |
//
// In a private store, taking it always succeeds. A shared store differs in two ways:
//  - Taking it can time out, so that a process that is stopped while it holds the lock does not
//    stop the others.
//  - A process has its owner number from ProcessLocks. Whoever can lock that number's byte knows
//    that the holder is dead, and sets the word to kOwnerDied. The next holder then recovers.
//
// A robust pthread mutex would name its holder by thread id, which two containers that share
// /dev/shm can both have. tests/native/spin/lock.pml checks this protocol.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <stdexcept>

#include "core/shared/membership.h"
#include "core/shared/process_locks.h"
#include "core/store/state.h"

namespace servecore {

// Thrown by operations that must not fail silently, such as an invalidation.
struct LockTimeout : std::runtime_error {
  LockTimeout()
      : runtime_error(
            "the shared cache's lock was not free for 2 s: a process that holds it may be "
            "stopped") {}
};

class StoreLock {
 public:
  enum class Wait : std::uint8_t {
    kNever,  // and the holder may not pin or unpin, since its Membership is not brought up to date
    kShort,  // 250 ms; after a timeout, no wait at all until this process next gets the lock
    kLong,   // 2 s
  };

  // `locks` is null for a private store.
  StoreLock(StoreState& state, Membership& membership, ProcessLocks* locks)
      : state_(&state),
        membership_(&membership),
        locks_(locks),
        word_(&state.header().lock),
        owner_(locks == nullptr ? 1 : 0) {}

  // Only a hint.
  [[nodiscard]] bool is_held() const { return word_->load(std::memory_order_relaxed) != 0; }

  [[nodiscard]] bool has_sleepers() const {
    return (word_->load(std::memory_order_relaxed) & kSleepers) != 0;
  }

  // Returns whether the lock is now held.
  bool acquire(Wait wait) {
    if (wait == Wait::kNever && is_held()) return false;
    const std::uint32_t owner = owner_.load(std::memory_order_acquire);
    std::uint32_t free = 0;
    const bool at_once =
        owner != 0 && word_->compare_exchange_strong(free, owner, std::memory_order_acquire);
    if (!at_once && !acquire_slowly(wait)) return false;
    return wait == Wait::kNever || !membership_->needs_catch_up() || catch_up();
  }

  void release() {
    if ((word_->exchange(0, std::memory_order_release) & kSleepers) != 0) [[unlikely]]
      wake_one();
  }

  // Long enough for a waiting writer to wake, or for a reader to finish.
  static void sleep_briefly();

  void before_fork() { joining_.lock(); }
  void after_fork_in_parent() { joining_.unlock(); }
  void after_fork_in_child();

 private:
  static constexpr std::uint32_t kSleepers = 1U << 31U;
  static constexpr std::uint32_t kOwnerDied = kSleepers - 1;

  bool join();
  bool acquire_slowly(Wait wait);
  bool take(std::uint32_t seen, std::uint32_t sleepers);
  bool mark_if_held_by(std::uint32_t dead_owner);
  bool catch_up();
  void wake_one() const;

  StoreState* state_;
  Membership* membership_;
  ProcessLocks* locks_;
  std::atomic<std::uint32_t>* word_;
  std::atomic<std::uint32_t> owner_;  // what this process writes to the word; zero until it joins
  std::atomic<bool> timed_out_ = false;
  std::mutex joining_;
};

// Holds the lock for a scope. Converts to false if the lock could not be taken.
class LockGuard {
 public:
  explicit LockGuard(StoreLock& lock, StoreLock::Wait wait = StoreLock::Wait::kShort)
      : lock_(&lock), wait_(wait), held_(lock.acquire(wait)) {}
  ~LockGuard() { unlock(); }
  LockGuard(const LockGuard&) = delete;
  LockGuard& operator=(const LockGuard&) = delete;

  explicit operator bool() const { return held_; }

  void unlock() {
    if (held_) lock_->release();
    held_ = false;
  }
  [[nodiscard]] bool lock() { return held_ = lock_->acquire(wait_); }

  // Gives waiting writers a turn. With `sleep`, it sleeps even if none is waiting. Returns whether
  // the lock is held again. Requires: the lock is held.
  [[nodiscard]] bool yield(bool sleep = false) {
    // A needless release would let in a reader, which could lose its core by waking this thread.
    if (!sleep && !lock_->has_sleepers()) return true;
    lock_->release();
    StoreLock::sleep_briefly();
    return lock();
  }

 private:
  StoreLock* lock_;
  StoreLock::Wait wait_;
  bool held_;
};

// Waits longer than LockGuard, and throws LockTimeout if the lock could not be taken.
class RequiredLockGuard : public LockGuard {
 public:
  explicit RequiredLockGuard(StoreLock& lock) : LockGuard(lock, StoreLock::Wait::kLong) {
    if (!*this) throw LockTimeout();
  }
};

}  // namespace servecore
