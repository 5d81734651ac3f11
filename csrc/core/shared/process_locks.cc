#include "core/shared/process_locks.h"

#include "core/base/clock.h"

namespace servecore {
namespace {

std::int64_t byte_of(ProcessLocks::Kind kind, std::uint32_t number) {
  return (static_cast<std::int64_t>(kind) * ProcessSlot::kMaxCount) + number;
}

std::int64_t claim_byte(std::uint64_t id) {
  return (3 * ProcessSlot::kMaxCount) + static_cast<std::int64_t>(id >> 2U);
}

}  // namespace

// Requires: mutex_.
bool ProcessLocks::open() {
  if (!locks_.is_open()) locks_ = ByteLocks(segment_fd_);
  return locks_.is_open();
}

std::optional<std::uint32_t> ProcessLocks::take(Kind kind, std::uint32_t count) {
  const std::scoped_lock lock(mutex_);
  std::uint64_t& next_search_ns = next_search_ns_[static_cast<std::size_t>(kind)];
  if (now_ns() < next_search_ns || !open()) return std::nullopt;
  for (std::uint32_t number = 0; number < count; ++number) {
    const std::int64_t byte = byte_of(kind, number);
    if (taken_.contains(byte) || !locks_.try_lock(byte)) continue;
    taken_.insert(byte);
    return number;
  }
  next_search_ns = now_ns() + 1'000'000'000;
  return std::nullopt;
}

void ProcessLocks::if_dead(Kind kind, std::uint32_t number, const std::function<void()>& clean_up) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t byte = byte_of(kind, number);
  if (taken_.contains(byte) || !open() || !locks_.try_lock(byte)) return;
  clean_up();
  locks_.unlock(byte);
}

// If the file cannot be opened, every process computes the answer itself.
bool ProcessLocks::claim(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  return !open() || locks_.try_lock(claim_byte(id));
}

void ProcessLocks::unclaim(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  locks_.unlock(claim_byte(id));
}

bool ProcessLocks::is_claimed_elsewhere(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  return open() && locks_.is_locked_by_other(claim_byte(id));
}

void ProcessLocks::after_fork_in_child() {
  locks_ = {};
  taken_.clear();
  mutex_.unlock();
}

}  // namespace servecore
