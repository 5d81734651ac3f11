#include "core/store.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "core/clock.h"
#include "core/placement.h"

namespace servecore {
namespace {

using Lock = std::lock_guard<Ledger>;

// How many entries a long operation handles before it lets others have the lock.
constexpr std::size_t kStepsPerLock = 256;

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

Store::Store(std::size_t bytes, const Secret& secret, std::size_t arena_bytes)
    : capacity_(checked_size(arena_bytes == 0 ? bytes : arena_bytes)),
      region_(checked_size(bytes)),
      ledger_(region_, arena_bytes),
      fork_guard_(ledger_),
      digest_path_(digest_paths().front()),
      secret_(secret) {}

Stamp Store::stamp(const Scope& scope) {
  const Lock lock(ledger_);
  return {.scope = scope,
          .model_slot = ledger_.models().claim(scope.model),
          .epoch = ledger_.epoch_of(scope),
          .checked_at = ledger_.header().latest_epoch};
}

bool Store::is_current(const Stamp& stamp) const {
  return is_latest(stamp) || ledger_.epoch_of(stamp.scope) == stamp.epoch;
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
  pin.lent_ = lend && ledger_.pins().can_lend();
  pin.slot_ = ledger_.pin(ref, pin.lent_ ? PinTable::kLent : this_thread());
  pin.entry_ = &ledger_.entry(ref);
  pin.store_ = this;
}

void Store::detach(Pin& pin) {
  ledger_.unpin(pin.slot_);
  pin.store_ = nullptr;
}

void Store::look_up(const Key& key, Pin& pin, Lookup lookup) {
  Counters& counters = ledger_.counters(key.stamp.model_slot);
  const Ref ref = find_live(key);
  if (ref == kNone || ledger_.pins().full()) {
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
  const Lock lock(ledger_);
  recount_as_miss(ledger_.counters(key.stamp.model_slot), *pin.entry_, lookup);
  detach(pin);
}

[[gnu::flatten]] Pin Store::find(const Key& key, Lookup lookup) {
  Pin pin;
  {
    const Lock lock(ledger_);
    look_up(key, pin, lookup);
  }
  verify(key, pin, lookup);
  return pin;
}

[[gnu::flatten]] std::size_t Store::find(std::span<const Key> keys, std::span<Pin> pins,
                                         Lookup lookup) {
  std::size_t done = 0;
  {
    const Lock lock(ledger_);
    for (const Key& key : keys) ledger_.index().prefetch_entry(key.digest);
    while (done == 0 || (done < keys.size() && !ledger_.pins().full())) {
      look_up(keys[done], pins[done], lookup);
      ++done;
    }
  }
  for (std::size_t i = 0; i < done; ++i) verify(keys[i], pins[i], lookup);
  return done;
}

Pin Store::share(const Pin& pin) {
  Pin shared;
  const Lock lock(ledger_);
  if (ledger_.pins().can_lend()) attach(shared, ledger_.pins().records()[pin.slot_].entry, true);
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
  const Lock lock(ledger_);
  for (Pin& pin : pins) {
    if (pin) detach(pin);
  }
}

// Requires: the lock.
void Store::unlist(const Key& key, const Pin& pin) {
  if (pin.entry_->listed) ledger_.drop(ledger_.index().find(key.digest));
}

void Store::retract(const Key& key, const Pin& pin, Lookup lookup) {
  const Lock lock(ledger_);
  Counters& counters = ledger_.counters(key.stamp.model_slot);
  recount_as_miss(counters, *pin.entry_, lookup);
  ++counters.errors;
  unlist(key, pin);
}

Store::Reservation Store::reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                                  ReserveOptions options) {
  const std::size_t granules = granules_for(Entry::body_offset(key.request.size(), head_size)) +
                               granules_for(std::min(body_size, Ledger::kMaxBytes));
  Reservation reservation;
  std::unique_lock lock(ledger_);
  if (const Ref held = find_live(key); held != kNone && !ledger_.pins().full()) {
    Pin rival;
    ledger_.touch(held);
    attach(rival, held, false);
    lock.unlock();
    reservation.held = same_request(*rival.entry_, key);
    lock.lock();
    detach(rival);
    if (reservation.held) return reservation;
  }
  const bool admissible =
      is_current(key.stamp) && !ledger_.pins().full() && head_size <= UINT32_MAX;
  const std::size_t arena_granules = (options.arena_size + kArenaGranule - 1) / kArenaGranule;
  const Ref ref = admissible ? make_room(ledger_, granules, arena_granules) : kNone;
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
  std::unique_lock lock(ledger_);
  // A rival got here first. It stays if it answers the same request, and goes if it only shares
  // the digest.
  for (Ref held = find_live(key); held != kNone && !ledger_.pins().full(); held = find_live(key)) {
    Pin rival;
    attach(rival, held, false);
    lock.unlock();
    if (same_request(*rival.entry_, key)) return true;
    lock.lock();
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
    ledger_.list(ledger_.pins().records()[pin.slot_].entry);
  }
  ++(admissible ? counters.inserts : counters.rejected);
  detach(pin);
  return admissible;
}

bool Store::erase(const Key& key) {
  // Compared under the lock, because a deletion must not fail for want of a pin.
  const Lock lock(ledger_);
  const Ref ref = find_live(key);
  if (ref == kNone || !same_request(ledger_.entry(ref), key)) return false;
  ledger_.drop(ref);
  return true;
}

std::size_t Store::evict(std::size_t count) {
  std::size_t evicted = 0;
  while (evicted < count) {
    const Lock lock(ledger_);
    for (std::size_t step = 0; step < kStepsPerLock && evicted < count; ++step, ++evicted) {
      if (ledger_.least_recent() == kNone) return evicted;
      ledger_.evict(ledger_.least_recent());
    }
  }
  return evicted;
}

void Store::invalidate(NameId name, std::optional<NameId> model) {
  std::optional<std::uint16_t> slot;
  {
    const Lock lock(ledger_);
    ledger_.epochs().advance(name, ++ledger_.header().latest_epoch);
    if (model) slot = ledger_.models().find(*model);
  }
  if (slot) sweep(*slot);
  if (!model) sweep_all();
}

void Store::clear() {
  {
    const Lock lock(ledger_);
    ledger_.header().cleared_at = ++ledger_.header().latest_epoch;
  }
  sweep_all();
}

// Drops a model's stale entries. Those that stay move to the new end of its list, so no cursor has
// to survive while the lock is released, and sweeps may overlap.
void Store::sweep(std::uint16_t model_slot) {
  ModelList entries = ledger_.entries_of(model_slot);
  std::uint64_t left = UINT64_MAX;
  while (left > 0) {
    const Lock lock(ledger_);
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

void Store::sweep_all() {
  for (std::size_t slot = 0; slot < ledger_.models().all().size(); ++slot) {
    sweep(static_cast<std::uint16_t>(slot));
  }
}

void Store::add_time(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t ns) {
  const Lock lock(ledger_);
  ledger_.counters(stamp.model_slot).*counter += ns;
}

Counters Store::stats(std::optional<NameId> model) {
  const Lock lock(ledger_);
  if (model) {
    const auto slot = ledger_.models().find(*model);
    return slot ? ledger_.counters(*slot) : Counters{};
  }
  Counters total{};
  for (const Models::Slot& slot : ledger_.models().all()) {
    if (slot.taken) total += slot.counters;
  }
  const Heap& heap = ledger_.has_arena() ? ledger_.arena() : ledger_.heap();
  total.used_bytes =
      (heap.granules() - heap.free_granules()) * (ledger_.has_arena() ? kArenaGranule : kGranule);
  return total;
}

}  // namespace servecore
