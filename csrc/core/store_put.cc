// Store: making room, reserving and publishing.
#include <algorithm>

#include "core/base/clock.h"
#include "core/store.h"

namespace servecore {
namespace {

// How many times a put sleeps briefly for another thread to leave the room that it needs.
constexpr int kMaxWaits = 20;

// How many ranges a put tries to clear. Only other threads can make it need more than one.
constexpr int kMaxRanges = 16;

}  // namespace

bool Store::wait_until_possible(LockGuard& lock, const Placement& placement) {
  if (placement.exceeds_heap()) return false;
  for (int waits = 0; state_.pins().full() || !placement.possible();) {
    if (reclaim()) continue;
    if (!state_.has_retired() || ++waits > kMaxWaits || !lock.yield(true)) return false;
  }
  return true;
}

// Lets other writers have the lock. Meanwhile the hole is allocated to `pin`, so that they do not
// take it. Returns the hole, or kNone if it was lost.
[[gnu::noinline]] Ref Store::yield_keeping(LockGuard& lock, const Placement& placement, Ref hole,
                                           Pin& pin) {
  const bool blocked = placement.is_blocked(hole);
  if (placement.in_arena()) {
    state_.allocate_in_arena(pin.token_.entry, hole, placement.size_of(hole));
  } else {
    attach(pin, state_.allocate(hole, placement.size_of(hole)), false);
  }
  if (!lock.yield(blocked)) return kNone;
  state_.drain_all();
  reclaim();
  return placement.in_arena() ? state_.release_in_arena(pin.token_.entry) : detach(pin).in_heap;
}

// Returns a hole that fits, or kNone. For the arena, `pin` holds the entry that the hole is for.
// Otherwise it must be empty.
Ref Store::make_room(LockGuard& lock, Placement& placement, Pin& pin) {
  for (int range = 0; range < kMaxRanges && lock && wait_until_possible(lock, placement); ++range) {
    Ref hole = placement.first_hole();
    // A blocked range is given up, unless clearing it has already taken a whole step.
    for (int waits = kMaxWaits; hole != kNone; hole = yield_keeping(lock, placement, hole, pin)) {
      const std::uint32_t size_before = placement.size_of(hole);
      hole = placement.grow(hole);
      if (placement.fits(hole)) return hole;
      if (placement.is_blocked(hole) && waits++ >= kMaxWaits) break;
      if (placement.size_of(hole) > size_before) waits = 0;
    }
    if (lock) reclaim();  // the reader that was in the way may be dead
  }
  return kNone;
}

// Returns whether `pin` now holds an entry with all the room that was asked for.
bool Store::allocate(LockGuard& lock, std::size_t granules, std::size_t arena_granules, Pin& pin) {
  state_.drain_all();
  if (++reservations_ % kStepsPerLock == 0) reclaim();
  if (state_.has_retired()) state_.free_retired();

  std::optional<Placement> in_arena;
  if (arena_granules > 0) {
    in_arena.emplace(state_, true, arena_granules);
    if (!wait_until_possible(lock, *in_arena)) return false;
  }
  Placement in_heap(state_, false, granules);
  Ref hole = make_room(lock, in_heap, pin);
  if (hole == kNone) return false;
  attach(pin, state_.allocate(hole, granules), false);
  if (!in_arena) return true;
  hole = make_room(lock, *in_arena, pin);
  if (hole != kNone) state_.allocate_in_arena(pin.token_.entry, hole, arena_granules);
  return hole != kNone;
}

Store::Reservation Store::reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                                  ReserveOptions options) {
  if (find(key, {.count_hit = false, .count_miss = false})) return {.pin = {}, .held = true};
  state_.policy().prefetch(key.digest);
  const std::size_t granules = granules_for(Entry::body_offset(key.request.size(), head_size)) +
                               granules_for(std::min(body_size, StoreState::kMaxBytes));
  const std::size_t arena_granules = (options.arena_size + kArenaGranule - 1) / kArenaGranule;
  Pin pin;
  bool allocated = false;
  if (is_valid(key.stamp) && head_size <= UINT32_MAX) {
    LockGuard lock(lock_);
    allocated = lock && allocate(lock, granules, arena_granules, pin);
  }
  if (!allocated) {
    if (options.count_rejection) count(key.stamp, &Counters::rejected, 1);
    return {};
  }
  Entry& entry = *pin.entry_;
  entry.request_size = key.request.size();
  entry.head_size = static_cast<std::uint32_t>(head_size);
  entry.body_size = body_size;
  copy_bytes(key.request, entry.request().data());
  return {.pin = std::move(pin)};
}

bool Store::publish(const Key& key, Pin pin, Lifetime lifetime,
                    std::optional<std::uint64_t> if_at) {
  const std::uint64_t expires_ns = lifetime.ttl_ns == 0 ? 0 : now_ns() + lifetime.ttl_ns;
  LockGuard lock(lock_);
  // Another put may have published this digest first. Its entry stays if it is for the same
  // request, and is replaced if the digests merely collide.
  Ref held = kNone;
  while (lock && (held = find_live(key)) != kNone && !state_.pins().full()) {
    Pin existing;
    attach(existing, held, false);
    lock.unlock();
    if (same_request(*existing.entry_, key)) return true;
    if (!lock.lock()) break;
    if (existing.entry_->is_listed()) state_.drop(held);
    detach(existing);
  }
  const bool admissible =
      lock && held == kNone && is_valid(key.stamp) && (!if_at || *if_at == log_position());
  if (admissible) {
    Entry& entry = *pin.entry_;
    entry.digest = key.digest;
    entry.scope = key.stamp.scope;
    entry.epoch = key.stamp.epoch;
    entry.model_slot = key.stamp.model_slot;
    entry.expires_ns = expires_ns;
    entry.ttl_class = ExpiryLists::class_of(lifetime.ttl_ns);
    entry.cost_ns = static_cast<float>(lifetime.cost_ns);
    state_.drain_all();
    state_.list(pin.token_.entry, lifetime.cost_is_stated);
  } else {
    count(key.stamp, &Counters::rejected, 1);
  }
  if (lock) detach(pin);
  return admissible;
}

}  // namespace servecore
