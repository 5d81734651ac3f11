// Lets other threads run during long copies and hashes, and while waiting for the store's lock.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>

#include "bind/python/c_api.h"
#include "bind/python/threading.h"
#include "core/base/clock.h"
#include "core/memory/strided_view.h"

namespace servecore::bind {

// Copying or hashing fewer bytes than this takes less time than releasing and retaking the GIL.
inline constexpr std::size_t kReleaseGilBytes = std::size_t{128} << 10U;

// Releases the GIL for a scope, in which no Python object may be touched. A free-threaded build
// needs this too, or a garbage collection would stop every other thread until the scope ends.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {
    if (!kFreeThreaded) held_.store(false, std::memory_order_relaxed);
  }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    if (!kFreeThreaded) spin_while_held();
    restore();
  }

 private:
  // A thread that waits for the GIL sleeps, and waking it costs more than a whole hit. If another
  // thread has just retaken the GIL through this class, it will usually release it again within a
  // microsecond. So spin briefly before waiting.
  static void spin_while_held() {
    constexpr std::uint64_t kSpinNs = 3000;
    if (!held_.exchange(true, std::memory_order_relaxed)) return;
    const std::uint64_t deadline = now_ns() + kSpinNs;
    while (held_.load(std::memory_order_relaxed) && now_ns() < deadline) {
    }
    held_.store(true, std::memory_order_relaxed);
  }

  void restore() const {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // The interpreter is exiting, and is unwinding this daemon thread. Our callers' destructors
      // would then run without the GIL, so block until the process ends instead.
      while (true) pause();
    }
  }

  alignas(kGranule) static inline std::atomic<bool> held_;  // only a hint
  PyThreadState* thread_;
};

template <class Work>
[[gnu::noinline]] auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

// `work` must not touch Python objects.
template <class Work>
[[gnu::always_inline]] inline auto without_gil_if(bool is_slow, Work work) {
  if (is_slow) [[unlikely]]
    return without_gil(work);
  return work();
}

// Runs `work`, which copies or hashes `bytes` bytes, and must not touch Python objects.
template <class Work>
[[gnu::always_inline]] inline auto without_gil_if_large(std::size_t bytes, Work work) {
  return without_gil_if(bytes >= kReleaseGilBytes, work);
}

inline void copy(const StridedView& source, std::byte* out) {
  without_gil_if_large(source.size(), [&] { source.copy_to(out); });
}

}  // namespace servecore::bind
