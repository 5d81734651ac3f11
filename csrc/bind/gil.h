// Lets other threads run during long copies and hashes.
#pragma once

#include <unistd.h>

#include <cstddef>

#include "bind/python.h"
#include "core/source.h"

namespace servecore::bind {

// Below this, the work takes less time than handing the GIL over and getting it back.
inline constexpr std::size_t kLongWorkBytes = std::size_t{128} << 10U;

// Nothing may touch Python while this lives.
class ReleasedGil {
 public:
  ReleasedGil() : thread_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  ~ReleasedGil() { restore(); }

 private:
  void restore() const {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // The interpreter is exiting, and wants to unwind this daemon thread. Our callers'
      // destructors would then run without the GIL, so wait for the process to end instead.
      while (true) pause();
    }
  }

  PyThreadState* thread_;
};

template <class Work>
void without_gil(Work&& work) {
  const ReleasedGil released;
  work();
}

template <class Work>
void work_on(std::size_t bytes, Work&& work) {
  if (bytes < kLongWorkBytes) [[likely]] {
    work();
  } else {
    without_gil(work);
  }
}

inline void copy(const Source& source, std::byte* out) {
  work_on(source.size(), [&] { source.copy_to(out); });
}

}  // namespace servecore::bind
