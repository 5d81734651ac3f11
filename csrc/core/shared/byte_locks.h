// Locks on single bytes of a shared segment's file (open file description locks).
//
// The kernel drops such a lock when the last process that has the description open exits. Other
// processes can therefore test whether the holder is alive, with no timeout and no pid.
#pragma once

#include <cstdint>

namespace servecore {

// Owns a private open file description of the segment. No mapping refers to it, since a mapping
// would keep its locks alive.
class ByteLocks {
 public:
  ByteLocks() = default;
  explicit ByteLocks(int segment_fd);  // check is_open() for failure
  ByteLocks(ByteLocks&& other) noexcept;
  ByteLocks& operator=(ByteLocks&& other) noexcept;
  ~ByteLocks();

  [[nodiscard]] bool is_open() const { return fd_ >= 0; }
  [[nodiscard]] bool try_lock(std::int64_t byte) const;
  void unlock(std::int64_t byte) const;

  // Also true if the query fails, since treating a live process as dead would free memory that its
  // views still use.
  [[nodiscard]] bool is_locked_by_other(std::int64_t byte) const;

 private:
  int fd_ = -1;
};

}  // namespace servecore
