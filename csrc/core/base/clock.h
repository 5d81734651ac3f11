#pragma once

#include <cstdint>
#include <ctime>

namespace servecore {

// Nanoseconds since boot: the same in every process, and still running while the host sleeps.
inline std::uint64_t now_ns() {
  timespec time{};
  clock_gettime(CLOCK_BOOTTIME, &time);
  return (static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000U) +
         static_cast<std::uint64_t>(time.tv_nsec);
}

}  // namespace servecore
