// The one lock that guards a store's bookkeeping.
//
// A private store has a plain mutex, and taking it always succeeds. A shared store has a robust
// mutex, which differs in two ways:
//  - Taking it can time out, so that a process that is stopped while it holds the lock does not
//    stop the others.
//  - If its holder dies, the next thread to take it rebuilds the StoreState.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "core/shared/membership.h"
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
    kShort,  // 250 ms; after a timeout, no wait at all until this process next gets the lock
    kLong,   // 2 s
  };

  StoreLock(StoreState& state, Membership& membership)
      : state_(&state),
        membership_(&membership),
        mutex_(&state.header().mutex),
        is_shared_(membership.is_shared()) {}

  // Returns whether the lock is now held.
  bool acquire(Wait wait) {
    if (is_shared_) return acquire_shared(wait);
    pthread_mutex_lock(mutex_);
    return true;
  }
  void release() { pthread_mutex_unlock(mutex_); }

 private:
  bool acquire_shared(Wait wait);
  int wait_for_mutex(Wait wait);

  StoreState* state_;
  Membership* membership_;
  pthread_mutex_t* mutex_;
  bool is_shared_;
  std::atomic<bool> timed_out_ = false;
};

// Holds the lock for a scope. Converts to false if the lock could not be taken.
class LockGuard {
 public:
  explicit LockGuard(StoreLock& lock, StoreLock::Wait wait = StoreLock::Wait::kShort)
      : lock_(&lock), held_(lock.acquire(wait)) {}
  ~LockGuard() { unlock(); }
  LockGuard(const LockGuard&) = delete;
  LockGuard& operator=(const LockGuard&) = delete;

  explicit operator bool() const { return held_; }

  void unlock() {
    if (held_) lock_->release();
    held_ = false;
  }
  [[nodiscard]] bool lock() { return held_ = lock_->acquire(StoreLock::Wait::kShort); }

 private:
  StoreLock* lock_;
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
