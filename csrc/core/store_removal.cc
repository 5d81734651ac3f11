// Store: deleting, evicting on request, invalidating and sweeping.
#include <algorithm>

#include "core/store.h"

namespace servecore {

bool Store::erase(const Key& key) {
  // The request is compared under the lock, so that a deletion cannot fail because no pin is free.
  const RequiredLockGuard lock(lock_);
  const Ref ref = find_live(key);
  if (ref == kNone || !same_request(state_.entry(ref), key)) return false;
  state_.drop(ref);
  return true;
}

std::size_t Store::evict(std::size_t count) {
  RequiredLockGuard lock(lock_);
  for (std::size_t evicted = 0; evicted < count; ++evicted) {
    if (evicted % kStepsPerLock == 0) {
      if (evicted > 0 && !lock.yield()) throw LockTimeout();
      state_.drain_all();
    }
    const Ref victim = state_.policy().victim(false);
    if (victim == kNone) return evicted;
    state_.evict(victim);
  }
  return count;
}

void Store::invalidate(std::optional<NameId> name) {
  const RequiredLockGuard lock(lock_);
  state_.advance_epoch(name);
}

// The position moves last. If a kill comes first, another process replays the record again.
bool Store::replay_invalidation(std::uint64_t from, std::uint64_t to, std::optional<NameId> name) {
  const RequiredLockGuard lock(lock_);
  if (log_position() != from) return false;
  state_.advance_epoch(name);
  state_.header().log_position = to;
  return true;
}

bool Store::replay_deletion(std::uint64_t from, std::uint64_t to, const Scope& scope,
                            Digest digest) {
  const RequiredLockGuard lock(lock_);
  if (log_position() != from) return false;
  const Ref ref = state_.index().find(with_epoch(digest, state_.epoch_of(scope)));
  if (ref != kNone) state_.drop(ref);
  state_.header().log_position = to;
  return true;
}

// If the lock times out, the remaining stale entries are unreachable, and will be evicted.
void Store::sweep(std::optional<NameId> name) {
  LockGuard lock(lock_);
  if (!lock) return;
  if (name) {
    const NameCounts::Cell cell = state_.name_counts().of(*name);
    if (cell.names == 0) return;
    if (cell.model_slot != NameCounts::kSeveralModels) {
      sweep_slot(lock, cell.model_slot);
      return;
    }
  }
  for (std::size_t slot = 0; slot < state_.models().all().size(); ++slot) {
    if (!sweep_slot(lock, static_cast<std::uint16_t>(slot))) return;
  }
}

// Returns whether the lock is still held.
bool Store::sweep_slot(LockGuard& lock, std::uint16_t model_slot) {
  const std::uint64_t& entries = state_.counters(model_slot).entries;
  for (std::uint64_t left = entries; left > 0; left = std::min(left, entries)) {
    for (std::size_t step = 0; step < kStepsPerLock && left > 0; ++step, --left) {
      state_.sweep_one(model_slot);
    }
    if (!lock.yield()) return false;
  }
  return true;
}

}  // namespace servecore
