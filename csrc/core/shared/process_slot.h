// The number that identifies a process among those that share a store.
//
// A process holds slot n by locking byte n of the segment's file. If nobody holds that lock, the
// process has exited, and the pins recorded under its number can be released.
#pragma once

#include <cstdint>
#include <optional>

#include "core/shared/byte_locks.h"

namespace servecore {

struct ProcessSlot {
  static constexpr std::int64_t kMaxCount = 4096;

  // Takes the lowest free number. Returns nullopt if none is free, or the file cannot be opened.
  static std::optional<ProcessSlot> acquire(int segment_fd);

  ByteLocks locks;
  std::uint32_t number;
};

}  // namespace servecore
