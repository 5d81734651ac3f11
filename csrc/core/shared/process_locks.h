// The byte locks that this process alone holds on a shared segment. A forked child inherits none.
//
// Each byte stands for something that a process can own. If nobody has it locked, its owner is
// dead. Unlike a pid or a thread id, that means the same in every PID namespace.
//
//   | process slots | lock owners | readers | claims ...
//
// The first range belongs to ProcessSlot, whose locks a child may inherit. Nothing here needs the
// store's lock.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <set>

#include "core/shared/byte_locks.h"
#include "core/shared/process_slot.h"

namespace servecore {

class ProcessLocks {
 public:
  enum class Kind : std::uint8_t { kLockOwner = 1, kReader = 2 };

  // `segment_fd` must stay open while this object lives.
  explicit ProcessLocks(int segment_fd) : segment_fd_(segment_fd) {}

  // Takes the lowest free number below `count`, for as long as this object lives. After finding
  // none, it does not search again for a second.
  std::optional<std::uint32_t> take(Kind kind, std::uint32_t count);

  // Runs `clean_up` if no live process has the number. Nobody can take the number meanwhile.
  void if_dead(Kind kind, std::uint32_t number, const std::function<void()>& clean_up);

  // Single flight across processes. A claim tells the others that this process is computing `id`.
  bool claim(std::uint64_t id);
  void unclaim(std::uint64_t id);
  bool is_claimed_elsewhere(std::uint64_t id);

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

 private:
  bool open();

  int segment_fd_;
  std::mutex mutex_;  // guards the rest; no other lock is taken under it
  ByteLocks locks_;
  std::set<std::int64_t> taken_;  // a process's own locks do not conflict, so it must remember them
  std::array<std::uint64_t, 3> next_search_ns_{};  // by Kind
};

}  // namespace servecore
