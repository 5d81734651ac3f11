// One process's place among those that share a segment.
//
// A member holds a lock on one byte of the segment's file, through an open file description of its
// own. The kernel drops that lock once every thread of the process has ended, so a member's death
// is a fact, and never a guess from a timeout or a pid.
#pragma once

#include <cstdint>
#include <optional>

namespace servecore {

// A file description that no mapping and no other process refers to, for locks on single bytes.
class ByteLocks {
 public:
  ByteLocks() = default;
  explicit ByteLocks(int segment_fd);  // not open if that fails
  ByteLocks(ByteLocks&& other) noexcept;
  ByteLocks& operator=(ByteLocks&& other) noexcept;
  ~ByteLocks();

  [[nodiscard]] bool is_open() const { return fd_ >= 0; }
  [[nodiscard]] bool try_lock(std::int64_t byte) const;
  void unlock(std::int64_t byte) const;

  // Also true if we cannot tell, since taking a living member for dead would free its views.
  [[nodiscard]] bool is_locked_by_other(std::int64_t byte) const;

 private:
  int fd_ = -1;
};

struct Member {
  static constexpr std::int64_t kMost = 4096;

  // Takes the first free number. Returns nullopt if there is none.
  static std::optional<Member> join(int segment_fd);

  ByteLocks locks;
  std::uint32_t number;
};

}  // namespace servecore
