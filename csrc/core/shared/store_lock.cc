#include "core/shared/store_lock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <optional>

#include "core/base/clock.h"

namespace servecore {
namespace {

constexpr std::uint64_t kShortWaitNs = 250'000'000;
constexpr std::uint64_t kLongWaitNs = 2'000'000'000;
constexpr std::uint64_t kSpinNs = 5'000;  // several times as long as a put holds the lock

// Nobody wakes a sleeper when the holder dies, or when the waiter that was woken is killed.
constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 10'000'000};

}  // namespace

void StoreLock::sleep_briefly() {
  constexpr timespec kBrief{.tv_sec = 0, .tv_nsec = 50'000};
  nanosleep(&kBrief, nullptr);
}

[[gnu::noinline]] void StoreLock::wake_one() const {
  syscall(SYS_futex, word_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

// Requires: this process has locked the byte of `dead_owner`, so that no other can become it.
bool StoreLock::mark_if_held_by(std::uint32_t dead_owner) {
  for (std::uint32_t seen = *word_; (seen & ~kSleepers) == dead_owner;) {
    if (word_->compare_exchange_weak(seen, kOwnerDied | (seen & kSleepers))) return true;
  }
  return false;
}

bool StoreLock::join() {
  const std::scoped_lock lock(joining_);
  if (owner_ != 0) return true;
  const std::optional<std::uint32_t> number =
      locks_->take(ProcessLocks::Kind::kLockOwner, ProcessSlot::kMaxCount);
  if (!number) return false;
  mark_if_held_by(*number + 1);  // the last process to have this number may have died holding it
  owner_ = *number + 1;
  return true;
}

// Takes the lock if the word is still `seen`, and says that it has no live holder.
bool StoreLock::take(std::uint32_t seen, std::uint32_t sleepers) {
  const std::uint32_t holder = seen & ~kSleepers;
  if (holder != 0 && holder != kOwnerDied) return false;
  if (!word_->compare_exchange_strong(seen, owner_ | sleepers | (seen & kSleepers))) return false;
  if (holder == kOwnerDied) {
    state_->recover();
    membership_->request_catch_up();
  }
  return true;
}

[[gnu::noinline]] bool StoreLock::acquire_slowly(Wait wait) {
  if (owner_ == 0 && !join()) return false;
  if (take(*word_, 0)) return true;
  if (wait == Wait::kNever) return false;

  const std::uint64_t start_ns = now_ns();
  std::uint64_t patience_ns = wait == Wait::kLong ? kLongWaitNs : kShortWaitNs;
  if (wait == Wait::kShort && timed_out_) patience_ns = 0;
  while (patience_ns != 0 && now_ns() < start_ns + kSpinNs) {
    if (take(*word_, 0)) return true;
  }
  // A thread that has slept cannot tell whether others still do, so it keeps the bit set.
  while (!take(*word_, kSleepers)) {
    std::uint32_t seen = *word_;
    const std::uint32_t holder = seen & ~kSleepers;
    if (holder == 0 || holder == kOwnerDied) continue;
    if (locks_ != nullptr) {
      bool died = false;
      locks_->if_dead(ProcessLocks::Kind::kLockOwner, holder - 1,
                      [&] { died = mark_if_held_by(holder); });
      if (died) continue;
      if (now_ns() >= start_ns + patience_ns) {
        timed_out_ = true;
        membership_->request_catch_up();  // so that the next success clears timed_out_
        return false;
      }
    }
    if (word_->compare_exchange_strong(seen, seen | kSleepers)) {
      syscall(SYS_futex, word_, FUTEX_WAIT, seen | kSleepers, &kLongestSleep, nullptr, 0);
    }
  }
  return true;
}

// Releases the lock if it fails.
[[gnu::noinline]] bool StoreLock::catch_up() {
  if (!membership_->catch_up()) {
    release();
    return false;
  }
  timed_out_ = false;
  return true;
}

void StoreLock::after_fork_in_child() {
  if (locks_ != nullptr) owner_ = 0;
  joining_.unlock();
}

}  // namespace servecore
