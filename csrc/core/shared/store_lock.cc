#include "core/shared/store_lock.h"

#include <cerrno>
#include <ctime>

namespace servecore {
namespace {

constexpr long kSliceNs = 50'000'000;
constexpr int kShortSlices = 5;
constexpr int kLongSlices = 40;
constexpr int kSpins = 200;

}  // namespace

// Waits in short slices, because a wake-up is lost if the waiter that receives it is killed.
// It uses timedlock, since ThreadSanitizer does not understand clocklock.
[[gnu::noinline]] int StoreLock::wait_for_mutex(Wait wait) {
  int result = EBUSY;
  for (int spin = 0; spin < kSpins && result == EBUSY; ++spin)
    result = pthread_mutex_trylock(mutex_);
  int slices = wait == Wait::kLong ? kLongSlices : kShortSlices;
  if (wait == Wait::kShort && timed_out_.load(std::memory_order_relaxed)) slices = 0;
  for (; slices > 0 && (result == EBUSY || result == ETIMEDOUT); --slices) {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += kSliceNs;
    deadline.tv_sec += deadline.tv_nsec / 1'000'000'000;
    deadline.tv_nsec %= 1'000'000'000;
    result = pthread_mutex_timedlock(mutex_, &deadline);
  }
  return result;
}

[[gnu::noinline]] bool StoreLock::acquire_shared(Wait wait) {
  int result = pthread_mutex_trylock(mutex_);
  if (result == EBUSY) result = wait_for_mutex(wait);
  if (result == EOWNERDEAD) {
    state_->rebuild();
    pthread_mutex_consistent(mutex_);
    membership_->request_catch_up();
  } else if (result != 0) {
    timed_out_ = true;
    membership_->request_catch_up();  // so that the next success clears timed_out_
    return false;
  }
  if (membership_->needs_catch_up()) [[unlikely]] {
    if (!membership_->catch_up()) {
      release();
      return false;
    }
    timed_out_ = false;
  }
  return true;
}

}  // namespace servecore
