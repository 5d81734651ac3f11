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

// Epochs from here up are never current. Keys get them when the lock cannot be had.
constexpr Epoch kFirstDeadEpoch = Epoch{1} << 63U;

std::size_t checked_size(std::size_t bytes) {
  if (bytes < Ledger::kMinBytes || bytes > Ledger::kMaxBytes) {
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
      ledger_(region_, arena_bytes, segment.is_new),
      gate_(ledger_, region_.fd()),
      digest_path_(digest_paths().front()),
      secret_(secret) {}

Stamp Store::stamp(const Scope& scope) {
  const Lock lock(gate_);
  if (!lock) {
    static std::atomic<Epoch> next_dead = kFirstDeadEpoch;  // so that the key equals no other
    const Epoch dead = next_dead++;
    const std::uint16_t slot = ledger_.models().find(scope.model).value_or(Models::kSharedSlot);
    return {.scope = scope, .model_slot = slot, .epoch = dead, .checked_at = dead};
  }
  return {.scope = scope,
          .model_slot = ledger_.models().claim(scope.model),
          .epoch = ledger_.epoch_of(scope),
          .checked_at = ledger_.header().latest_epoch};
}

[[gnu::noinline]] void Store::count_stalled_miss(const Key& key, Lookup lookup) {
  if (lookup.count_miss) ++ledger_.models()[key.stamp.model_slot].stalled_misses;
}

// Returns false, which is what the put returns.
bool Store::count_stalled_put(const Key& key) {
  ++ledger_.models()[key.stamp.model_slot].stalled_puts;
  return false;
}

bool Store::is_current(const Stamp& stamp) const {
  return is_latest(stamp) || ledger_.epoch_of(stamp.scope) == stamp.epoch;
}

bool Store::is_alive(const Stamp& stamp) {
  if (is_latest(stamp)) return true;
  const Lock lock(gate_);
  return lock && is_current(stamp);
}

Ref Store::find_live(const Key& key) {
  if (!is_current(key.stamp)) return kNone;
  const Ref ref = ledger_.index().find(key.digest);
  if (ref == kNone) return kNone;
  const std::uint64_t expires_ns = ledger_.entry(ref).expires_ns;
  if (expires_ns == 0 || now_ns() < expires_ns) return ref;
  ledger_.evict(ref);
  return kNone;
}

void Store::attach(Pin& pin, Ref ref, bool lend) {
  pin.ticket_ = gate_.pin(ref, lend && gate_.can_lend());
  pin.entry_ = &ledger_.entry(ref);
  pin.store_ = this;
}

void Store::detach(Pin& pin) {
  gate_.unpin(pin.ticket_);
  pin.store_ = nullptr;
}

void Store::look_up(const Key& key, Pin& pin, Lookup lookup) {
  Counters& counters = ledger_.counters(key.stamp.model_slot);
  const Ref ref = find_live(key);
  if (ref == kNone || (ledger_.pins().full() && !gate_.bury_dead())) {
    if (lookup.count_miss) ++counters.misses;
    return;
  }
  ledger_.touch(ref);
  attach(pin, ref, lookup.lend);
  if (lookup.count_hit) {
    ++counters.hits;
    counters.saved_ns += static_cast<std::uint64_t>(pin.entry_->cost_ns);
  }
}

// Empties the pin if its entry answers another request with the same digest.
void Store::verify(const Key& key, Pin& pin, Lookup lookup) {
  if (!pin || same_request(*pin.entry_, key)) return;
  const Pin foreign = std::exchange(pin, {});
  if (const Lock lock(gate_); lock) {
    recount_as_miss(ledger_.counters(key.stamp.model_slot), *foreign.entry_, lookup);
  }
}

[[gnu::flatten]] Pin Store::find(const Key& key, Lookup lookup) {
  Pin pin;
  if (const Lock lock(gate_); lock) {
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
  if (const Lock lock(gate_); lock) {
    for (const Key& key : keys) ledger_.index().prefetch_entry(key.digest);
    while (done == 0 || (done < keys.size() && !ledger_.pins().full())) {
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
  const Lock lock(gate_);
  if (lock && gate_.can_lend()) attach(shared, pin.ticket_.entry, true);
  return shared;
}

// A block's place and size do not change while its entry is pinned, so this takes no lock.
ArenaBlock Store::arena_block_of(const Pin& pin) {
  const Ref block = pin.entry_->arena_block;
  if (block == kNone) return {};
  return {.offset = (block - ledger_.arena().begin()) * kArenaGranule,
          .size = ledger_.arena().size_of(block) * kArenaGranule};
}

[[gnu::flatten]] void Store::release(std::span<Pin> pins) {
  const Lock lock(gate_);
  for (Pin& pin : pins) {
    if (!pin) continue;
    if (lock) {
      detach(pin);
    } else {
      gate_.unpin_later(pin.ticket_);
      pin.store_ = nullptr;
    }
  }
}

// Requires: the lock.
void Store::unlist(const Key& key, const Pin& pin) {
  if (pin.entry_->listed) ledger_.drop(ledger_.index().find(key.digest));
}

void Store::retract(const Key& key, const Pin& pin, Lookup lookup) {
  const Lock lock(gate_);
  if (!lock) return;
  Counters& counters = ledger_.counters(key.stamp.model_slot);
  recount_as_miss(counters, *pin.entry_, lookup);
  ++counters.errors;
  unlist(key, pin);
}

// Dead members' pins are looked for now and then, and always before refusing. Requires: the lock.
Ref Store::allocate(std::size_t granules, std::size_t arena_granules) {
  if (gate_.is_shared() && ++reservations_ % kStepsPerLock == 0) gate_.bury_dead();
  do {
    const Ref ref = ledger_.pins().full() ? kNone : make_room(ledger_, granules, arena_granules);
    if (ref != kNone) return ref;
  } while (gate_.bury_dead());
  return kNone;
}

Store::Reservation Store::reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                                  ReserveOptions options) {
  const std::size_t granules = granules_for(Entry::body_offset(key.request.size(), head_size)) +
                               granules_for(std::min(body_size, Ledger::kMaxBytes));
  Reservation reservation;
  Pin rival;  // released after the lock
  Lock lock(gate_);
  if (const Ref held = lock ? find_live(key) : kNone; held != kNone && !ledger_.pins().full()) {
    ledger_.touch(held);
    attach(rival, held, false);
    lock.unlock();
    reservation.held = same_request(*rival.entry_, key);
    if (reservation.held) return reservation;
    if (lock.lock()) detach(rival);
  }
  if (!lock) {
    if (options.count_rejection) count_stalled_put(key);
    return reservation;
  }
  const bool admissible = is_current(key.stamp) && head_size <= UINT32_MAX;
  const std::size_t arena_granules = (options.arena_size + kArenaGranule - 1) / kArenaGranule;
  const Ref ref = admissible ? allocate(granules, arena_granules) : kNone;
  if (ref == kNone) {
    if (options.count_rejection) ++ledger_.counters(key.stamp.model_slot).rejected;
    return reservation;
  }
  Entry& entry = ledger_.entry(ref);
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
  Lock lock(gate_);
  if (!lock) return count_stalled_put(key);
  // A rival got here first. It stays if it answers the same request, and goes if it only shares
  // the digest.
  for (Ref held = find_live(key); held != kNone && !ledger_.pins().full(); held = find_live(key)) {
    Pin rival;
    attach(rival, held, false);
    lock.unlock();
    if (same_request(*rival.entry_, key)) return true;
    if (!lock.lock()) return count_stalled_put(key);
    unlist(key, rival);
    detach(rival);
  }
  Counters& counters = ledger_.counters(key.stamp.model_slot);
  const bool admissible = is_current(key.stamp) && ledger_.index().find(key.digest) == kNone;
  if (admissible) {
    Entry& entry = *pin.entry_;
    entry.digest = key.digest;
    entry.scope = key.stamp.scope;
    entry.epoch = key.stamp.epoch;
    entry.model_slot = key.stamp.model_slot;
    entry.expires_ns = expires_ns;
    entry.cost_ns = static_cast<float>(lifetime.cost_ns);
    ledger_.list(pin.ticket_.entry);
  }
  ++(admissible ? counters.inserts : counters.rejected);
  detach(pin);
  return admissible;
}

Key Store::for_removal(Key key) {
  const RequiredLock lock(gate_);
  if (key.stamp.epoch >= kFirstDeadEpoch) {
    const Epoch dead = std::exchange(key.stamp.epoch, ledger_.epoch_of(key.stamp.scope));
    key.digest = with_epoch(with_epoch(key.digest, dead), key.stamp.epoch);
  }
  if (is_current(key.stamp)) key.stamp.checked_at = latest_epoch();
  return key;
}

bool Store::erase(const Key& key) {
  // Compared under the lock, because a deletion must not fail for want of a pin.
  const RequiredLock lock(gate_);
  const Ref ref = find_live(key);
  if (ref == kNone || !same_request(ledger_.entry(ref), key)) return false;
  ledger_.drop(ref);
  return true;
}

std::size_t Store::evict(std::size_t count) {
  std::size_t evicted = 0;
  while (evicted < count) {
    const RequiredLock lock(gate_);
    for (std::size_t step = 0; step < kStepsPerLock && evicted < count; ++step, ++evicted) {
      if (ledger_.least_recent() == kNone) return evicted;
      ledger_.evict(ledger_.least_recent());
    }
  }
  return evicted;
}

void Store::invalidate(std::optional<NameId> name) {
  const RequiredLock lock(gate_);
  ledger_.advance_epoch(name);
}

void Store::sweep(std::optional<NameId> model) {
  if (!model) {
    for (std::size_t slot = 0; slot < ledger_.models().all().size(); ++slot) {
      sweep_slot(static_cast<std::uint16_t>(slot));
    }
    return;
  }
  Lock lock(gate_);
  const auto slot = lock ? ledger_.models().find(*model) : std::nullopt;
  lock.unlock();
  if (slot) sweep_slot(*slot);
}

// Drops a model's stale entries. Those that stay move to the new end of its list, so no cursor has
// to survive while the lock is released, and sweeps may overlap.
void Store::sweep_slot(std::uint16_t model_slot) {
  ModelList entries = ledger_.entries_of(model_slot);
  std::uint64_t left = UINT64_MAX;
  while (left > 0) {
    const Lock lock(gate_);
    if (!lock) return;  // what is left cannot be found, and will be evicted
    left = std::min(left, ledger_.counters(model_slot).entries);
    for (std::size_t step = 0; step < kStepsPerLock && left > 0; ++step, --left) {
      const Ref ref = entries.oldest();
      if (ledger_.entry(ref).epoch == ledger_.epoch_of(ledger_.entry(ref).scope)) {
        entries.renew(ref);
      } else {
        ledger_.drop(ref);
      }
    }
  }
}

void Store::count_as_hits(const Stamp& stamp, std::uint64_t misses, std::uint64_t cost_ns) {
  const Lock lock(gate_);
  if (!lock) return;
  Counters& counters = ledger_.counters(stamp.model_slot);
  counters.misses -= misses;
  counters.hits += misses;
  counters.saved_ns += misses * cost_ns;
}

void Store::count(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t amount) {
  const Lock lock(gate_);
  if (lock) ledger_.counters(stamp.model_slot).*counter += amount;
}

Counters Store::stats(std::optional<NameId> model) {
  const Lock lock(gate_);  // without it, the counters are read as they stand
  if (lock) gate_.bury_dead();
  if (model) {
    const auto slot = ledger_.models().find(*model);
    return slot ? ledger_.models()[*slot].total() : Counters{};
  }
  Counters total{};
  for (const Models::Slot& slot : ledger_.models().all()) {
    total += slot.total();
  }
  const Heap& heap = ledger_.has_arena() ? ledger_.arena() : ledger_.heap();
  total.used_bytes =
      (heap.granules() - heap.free_granules()) * (ledger_.has_arena() ? kArenaGranule : kGranule);
  return total;
}

}  // namespace servecore
