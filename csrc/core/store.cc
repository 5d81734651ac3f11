#include "core/store.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "core/base/clock.h"
#include "core/eviction/placement.h"

namespace servecore {
namespace {

// How many entries a long operation handles before it lets others have the lock.
constexpr std::size_t kStepsPerLock = 256;

// A key that is made during a lock timeout gets an epoch from here up, which is never current.
constexpr Epoch kFirstInvalidEpoch = Epoch{1} << 63U;

std::size_t checked_size(std::size_t bytes) {
  if (bytes < StoreState::kMinBytes || bytes > StoreState::kMaxBytes) {
    throw std::invalid_argument("a cache holds from 16 KiB to 256 GiB");
  }
  return bytes;
}

bool same_request(Entry& entry, const Key& key) { return same_bytes(entry.request(), key.request); }

void recount_as_miss(Counters& counters, const Entry& entry, Store::Lookup lookup) {
  if (lookup.count_hit) {
    --counters.hits;
    counters.saved_ns -= static_cast<std::uint64_t>(entry.cost_ns);
  }
  if (lookup.count_miss) ++counters.misses;
}

}  // namespace

Store::Store(std::size_t bytes, const Secret& secret, std::size_t arena_bytes, Segment segment)
    : capacity_(checked_size(arena_bytes == 0 ? bytes : arena_bytes)),
      region_(checked_size(bytes) - (segment.fd < 0 ? 0 : Segment::kTrailerBytes), segment.fd),
      state_(region_, arena_bytes, segment.is_new),
      membership_(state_, region_.fd()),
      lock_(state_, membership_),
      fork_handler_(lock_, membership_),
      digest_path_(digest_paths().front()),
      secret_(secret) {}

Stamp Store::stamp(const Scope& scope) {
  const LockGuard lock(lock_);
  if (!lock) {
    static std::atomic<Epoch> next_invalid = kFirstInvalidEpoch;  // so that the key equals no other
    const Epoch invalid = next_invalid++;
    const std::uint16_t slot =
        state_.models().find(scope.model).value_or(ModelStatsTable::kOverflowSlot);
    return {.scope = scope, .model_slot = slot, .epoch = invalid, .checked_at = invalid};
  }
  return {.scope = scope,
          .model_slot = state_.models().find_or_add(scope.model),
          .epoch = state_.epoch_of(scope),
          .checked_at = state_.header().latest_epoch};
}

[[gnu::noinline]] void Store::count_stalled_miss(const Key& key, Lookup lookup) {
  if (lookup.count_miss) ++state_.models()[key.stamp.model_slot].stalled_misses;
}

// Always returns false, for the rejected put to return.
bool Store::count_stalled_put(const Key& key) {
  ++state_.models()[key.stamp.model_slot].stalled_puts;
  return false;
}

bool Store::is_current(const Stamp& stamp) const {
  return is_latest(stamp) || state_.epoch_of(stamp.scope) == stamp.epoch;
}

bool Store::is_valid(const Stamp& stamp) {
  if (is_latest(stamp)) return true;
  const LockGuard lock(lock_);
  return lock && is_current(stamp);
}

Ref Store::find_live(const Key& key) {
  if (!is_current(key.stamp)) return kNone;
  const Ref ref = state_.index().find(key.digest);
  if (ref == kNone) return kNone;
  const std::uint64_t expires_ns = state_.entry(ref).expires_ns;
  if (expires_ns == 0 || now_ns() < expires_ns) return ref;
  state_.evict(ref);
  return kNone;
}

void Store::attach(Pin& pin, Ref ref, bool lend) {
  pin.token_ = membership_.pin(ref, lend && membership_.can_lend());
  pin.entry_ = &state_.entry(ref);
  pin.store_ = this;
}

void Store::detach(Pin& pin) {
  membership_.unpin(pin.token_);
  pin.store_ = nullptr;
}

void Store::look_up(const Key& key, Pin& pin, Lookup lookup) {
  Counters& counters = state_.counters(key.stamp.model_slot);
  const Ref ref = find_live(key);
  if (ref == kNone || (state_.pins().full() && !membership_.reclaim_dead_pins())) {
    if (lookup.count_miss) ++counters.misses;
    return;
  }
  state_.touch(ref);
  attach(pin, ref, lookup.lend);
  if (lookup.count_hit) {
    ++counters.hits;
    counters.saved_ns += static_cast<std::uint64_t>(pin.entry_->cost_ns);
  }
}

// Turns a hit into a miss if the entry belongs to a different request with the same digest.
void Store::verify(const Key& key, Pin& pin, Lookup lookup) {
  if (!pin || same_request(*pin.entry_, key)) return;
  const Pin foreign = std::exchange(pin, {});
  if (const LockGuard lock(lock_); lock) {
    recount_as_miss(state_.counters(key.stamp.model_slot), *foreign.entry_, lookup);
  }
}

[[gnu::flatten]] Pin Store::find(const Key& key, Lookup lookup) {
  Pin pin;
  if (const LockGuard lock(lock_); lock) {
    look_up(key, pin, lookup);
  } else {
    count_stalled_miss(key, lookup);
  }
  verify(key, pin, lookup);
  return pin;
}

[[gnu::flatten]] std::size_t Store::find(std::span<const Key> keys, std::span<Pin> pins,
                                         Lookup lookup) {
  std::size_t done = 0;
  if (const LockGuard lock(lock_); lock) {
    for (const Key& key : keys) state_.index().prefetch_entry(key.digest);
    while (done == 0 || (done < keys.size() && !state_.pins().full())) {
      look_up(keys[done], pins[done], lookup);
      ++done;
    }
  } else {
    for (; done < keys.size(); ++done) count_stalled_miss(keys[done], lookup);
  }
  for (std::size_t i = 0; i < done; ++i) verify(keys[i], pins[i], lookup);
  return done;
}

Pin Store::share(const Pin& pin) {
  Pin shared;
  const LockGuard lock(lock_);
  if (lock && membership_.can_lend()) attach(shared, pin.token_.entry, true);
  return shared;
}

// A block's offset and size do not change while its entry is pinned, so this takes no lock.
ArenaBlock Store::arena_block_of(const Pin& pin) {
  const Ref block = pin.entry_->arena_block;
  if (block == kNone) return {};
  return {.offset = (block - state_.arena().begin()) * kArenaGranule,
          .size = state_.arena().size_of(block) * kArenaGranule};
}

[[gnu::flatten]] void Store::release(std::span<Pin> pins) {
  const LockGuard lock(lock_);
  for (Pin& pin : pins) {
    if (!pin) continue;
    if (lock) {
      detach(pin);
    } else {
      membership_.unpin_later(pin.token_);
      pin.store_ = nullptr;
    }
  }
}

// Requires: the lock.
void Store::unlist(const Key& key, const Pin& pin) {
  if (pin.entry_->listed) state_.drop(state_.index().find(key.digest));
}

void Store::retract(const Key& key, const Pin& pin, Lookup lookup) {
  const LockGuard lock(lock_);
  if (!lock) return;
  Counters& counters = state_.counters(key.stamp.model_slot);
  recount_as_miss(counters, *pin.entry_, lookup);
  ++counters.errors;
  unlist(key, pin);
}

// Reclaims dead processes' pins periodically, and always before it gives up. Requires: the lock.
Ref Store::allocate(std::size_t granules, std::size_t arena_granules) {
  if (membership_.is_shared() && ++reservations_ % kStepsPerLock == 0)
    membership_.reclaim_dead_pins();
  do {
    const Ref ref = state_.pins().full() ? kNone : make_room(state_, granules, arena_granules);
    if (ref != kNone) return ref;
  } while (membership_.reclaim_dead_pins());
  return kNone;
}

Store::Reservation Store::reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                                  ReserveOptions options) {
  const std::size_t granules = granules_for(Entry::body_offset(key.request.size(), head_size)) +
                               granules_for(std::min(body_size, StoreState::kMaxBytes));
  Reservation reservation;
  Pin existing;  // declared first, so that it is released after the lock
  LockGuard lock(lock_);
  if (const Ref held = lock ? find_live(key) : kNone; held != kNone && !state_.pins().full()) {
    state_.touch(held);
    attach(existing, held, false);
    lock.unlock();
    reservation.held = same_request(*existing.entry_, key);
    if (reservation.held) return reservation;
    if (lock.lock()) detach(existing);
  }
  if (!lock) {
    if (options.count_rejection) count_stalled_put(key);
    return reservation;
  }
  const bool admissible = is_current(key.stamp) && head_size <= UINT32_MAX;
  const std::size_t arena_granules = (options.arena_size + kArenaGranule - 1) / kArenaGranule;
  const Ref ref = admissible ? allocate(granules, arena_granules) : kNone;
  if (ref == kNone) {
    if (options.count_rejection) ++state_.counters(key.stamp.model_slot).rejected;
    return reservation;
  }
  Entry& entry = state_.entry(ref);
  attach(reservation.pin, ref, false);
  lock.unlock();

  entry.request_size = key.request.size();
  entry.head_size = static_cast<std::uint32_t>(head_size);
  entry.body_size = body_size;
  copy_bytes(key.request, entry.request().data());
  return reservation;
}

bool Store::publish(const Key& key, Pin pin, Lifetime lifetime) {
  const std::uint64_t expires_ns = lifetime.ttl_ns == 0 ? 0 : now_ns() + lifetime.ttl_ns;
  LockGuard lock(lock_);
  if (!lock) return count_stalled_put(key);
  // Another put may have published this digest first. Its entry stays if it is for the same
  // request, and is replaced if the digests merely collide.
  for (Ref held = find_live(key); held != kNone && !state_.pins().full(); held = find_live(key)) {
    Pin existing;
    attach(existing, held, false);
    lock.unlock();
    if (same_request(*existing.entry_, key)) return true;
    if (!lock.lock()) return count_stalled_put(key);
    unlist(key, existing);
    detach(existing);
  }
  Counters& counters = state_.counters(key.stamp.model_slot);
  const bool admissible = is_current(key.stamp) && state_.index().find(key.digest) == kNone;
  if (admissible) {
    Entry& entry = *pin.entry_;
    entry.digest = key.digest;
    entry.scope = key.stamp.scope;
    entry.epoch = key.stamp.epoch;
    entry.model_slot = key.stamp.model_slot;
    entry.expires_ns = expires_ns;
    entry.cost_ns = static_cast<float>(lifetime.cost_ns);
    state_.list(pin.token_.entry);
  }
  ++(admissible ? counters.inserts : counters.rejected);
  detach(pin);
  return admissible;
}

Key Store::for_removal(Key key) {
  const RequiredLockGuard lock(lock_);
  if (key.stamp.epoch >= kFirstInvalidEpoch) {
    const Epoch invalid = std::exchange(key.stamp.epoch, state_.epoch_of(key.stamp.scope));
    key.digest = with_epoch(with_epoch(key.digest, invalid), key.stamp.epoch);
  }
  if (is_current(key.stamp)) key.stamp.checked_at = latest_epoch();
  return key;
}

bool Store::erase(const Key& key) {
  // The request is compared under the lock, so that a deletion cannot fail because no pin is free.
  const RequiredLockGuard lock(lock_);
  const Ref ref = find_live(key);
  if (ref == kNone || !same_request(state_.entry(ref), key)) return false;
  state_.drop(ref);
  return true;
}

std::size_t Store::evict(std::size_t count) {
  std::size_t evicted = 0;
  while (evicted < count) {
    const RequiredLockGuard lock(lock_);
    for (std::size_t step = 0; step < kStepsPerLock && evicted < count; ++step, ++evicted) {
      if (state_.least_recent() == kNone) return evicted;
      state_.evict(state_.least_recent());
    }
  }
  return evicted;
}

void Store::invalidate(std::optional<NameId> name) {
  const RequiredLockGuard lock(lock_);
  state_.advance_epoch(name);
}

void Store::sweep(std::optional<NameId> model) {
  if (!model) {
    for (std::size_t slot = 0; slot < state_.models().all().size(); ++slot) {
      sweep_slot(static_cast<std::uint16_t>(slot));
    }
    return;
  }
  LockGuard lock(lock_);
  const auto slot = lock ? state_.models().find(*model) : std::nullopt;
  lock.unlock();
  if (slot) sweep_slot(*slot);
}

// Drops a model's stale entries. Entries that stay are moved to the newest end of the model's list.
// So no cursor has to stay valid while the lock is released, and sweeps may overlap.
void Store::sweep_slot(std::uint16_t model_slot) {
  ModelList entries = state_.entries_of(model_slot);
  std::uint64_t left = UINT64_MAX;
  while (left > 0) {
    const LockGuard lock(lock_);
    if (!lock) return;  // the remaining stale entries are unreachable, and will be evicted
    left = std::min(left, state_.counters(model_slot).entries);
    for (std::size_t step = 0; step < kStepsPerLock && left > 0; ++step, --left) {
      const Ref ref = entries.oldest();
      if (state_.entry(ref).epoch == state_.epoch_of(state_.entry(ref).scope)) {
        entries.renew(ref);
      } else {
        state_.drop(ref);
      }
    }
  }
}

void Store::count_as_hits(const Stamp& stamp, std::uint64_t misses, std::uint64_t cost_ns) {
  const LockGuard lock(lock_);
  if (!lock) return;
  Counters& counters = state_.counters(stamp.model_slot);
  counters.misses -= misses;
  counters.hits += misses;
  counters.saved_ns += misses * cost_ns;
}

void Store::count(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t amount) {
  const LockGuard lock(lock_);
  if (lock) state_.counters(stamp.model_slot).*counter += amount;
}

Counters Store::stats(std::optional<NameId> model) {
  const LockGuard lock(lock_);  // on a timeout, the counters are read without it
  if (lock) membership_.reclaim_dead_pins();
  if (model) {
    const auto slot = state_.models().find(*model);
    return slot ? state_.models()[*slot].total() : Counters{};
  }
  Counters total{};
  for (const ModelStatsTable::Slot& slot : state_.models().all()) {
    total += slot.total();
  }
  const Heap& heap = state_.has_arena() ? state_.arena() : state_.heap();
  total.used_bytes =
      (heap.granules() - heap.free_granules()) * (state_.has_arena() ? kArenaGranule : kGranule);
  return total;
}

}  // namespace servecore
