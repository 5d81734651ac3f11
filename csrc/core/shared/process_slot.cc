#include "core/shared/process_slot.h"

#include <utility>

namespace servecore {

std::optional<ProcessSlot> ProcessSlot::acquire(int segment_fd) {
  ByteLocks locks(segment_fd);
  for (std::uint32_t number = 0; locks.is_open() && number < kMaxCount; ++number) {
    if (locks.try_lock(number)) return ProcessSlot{.locks = std::move(locks), .number = number};
  }
  return std::nullopt;
}

}  // namespace servecore
