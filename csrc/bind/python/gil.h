// Lets other threads run during long copies and hashes.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>

#include "bind/python/c_api.h"
#include "core/base/clock.h"
#include "core/memory/strided_view.h"

namespace servecore::bind {

// Below this, the work takes less time than handing the GIL over and getting it back.
inline constexpr std::size_t kLongWorkBytes = std::size_t{128} << 10U;

// Nothing may touch Python while this lives.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) { retaken_.store(false, std::memory_order_relaxed); }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() {
    wait_for_turn();
    restore();
  }

 private:
  // Waiting for the GIL means sleeping, and waking costs more than a whole hit. A thread that has
  // just come back from our work usually lets go again within a microsecond, so spin for that.
  static void wait_for_turn() {
    constexpr std::uint64_t kSpinNs = 3000;
    if (!retaken_.exchange(true, std::memory_order_relaxed)) return;
    const std::uint64_t deadline = now_ns() + kSpinNs;
    while (retaken_.load(std::memory_order_relaxed) && now_ns() < deadline) {
    }
    retaken_.store(true, std::memory_order_relaxed);
  }

  void restore() const {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // The interpreter is exiting, and wants to unwind this daemon thread. Our callers'
      // destructors would then run without the GIL, so wait for the process to end instead.
      while (true) pause();
    }
  }

  alignas(kGranule) static inline std::atomic<bool> retaken_;  // only a hint
  PyThreadState* thread_;
};

template <class Work>
[[gnu::noinline]] auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

template <class Work>
[[gnu::always_inline]] inline auto work_on(std::size_t bytes, Work work) {
  if (bytes >= kLongWorkBytes) [[unlikely]]
    return without_gil(work);
  return work();
}

inline void copy(const Source& source, std::byte* out) {
  work_on(source.size(), [&] { source.copy_to(out); });
}

}  // namespace servecore::bind
