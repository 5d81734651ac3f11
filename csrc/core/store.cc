// Store: creation, lookups and counters.
#include "core/store.h"

#include <stdexcept>

namespace servecore {
namespace {

// A reader offers to drain its ring from this many uses on. The rest of the ring gives another
// holder of the lock time to leave.
constexpr std::uint32_t kDrainAt = Reader::kRingSize * 3 / 4;

std::size_t checked_size(std::size_t bytes) {
  if (bytes < StoreState::kMinBytes || bytes > StoreState::kMaxBytes) {
    throw std::invalid_argument("a cache holds from 16 KiB to 256 GiB");
  }
  return bytes;
}

std::uint64_t cost_of(const Entry& entry) { return static_cast<std::uint64_t>(entry.cost_ns); }

}  // namespace

Store::Store(std::size_t bytes, const Secret& secret, std::size_t arena_bytes, Segment segment,
             const PolicyType& policy)
    : capacity_(checked_size(arena_bytes == 0 ? bytes : arena_bytes)),
      region_(checked_size(bytes) - (segment.fd < 0 ? 0 : Segment::kTrailerBytes), segment.fd),
      state_(region_, arena_bytes, policy, segment.is_new),
      membership_(state_, region_.fd()),
      process_locks_(region_.fd()),
      readers_(state_.readers(), is_shared() ? &process_locks_ : nullptr),
      lock_(state_, membership_, is_shared() ? &process_locks_ : nullptr),
      fork_handler_(lock_, membership_, readers_, process_locks_),
      digest_path_(digest_paths().front()),
      secret_(secret) {}

Stamp Store::stamp(const Scope& scope) {
  const Epoch latest = latest_epoch();  // first, so that it is never newer than the scope's epoch
  return {.scope = scope,
          .model_slot = state_.models().find_or_add(scope.model),
          .epoch = state_.epoch_of(scope),
          .checked_at = latest};
}

[[gnu::flatten]] Pin Store::find(const Key& key, Lookup lookup) {
  ReaderPool::Handle* handle = readers_.borrow_usual();
  if (handle == nullptr) [[unlikely]]
    return find_with_another_reader(key, lookup);
  return find_with(*handle, key, lookup);
}

Pin Store::find_with(ReaderPool::Handle& handle, const Key& key, Lookup lookup) {
  Pin pin;
  Reader& reader = handle.reader();
  const Ref ref = is_valid(key.stamp) ? state_.index().find(key.digest, reader.hazards()) : kNone;
  Entry& entry = state_.entry(ref);
  const bool expired = ref != kNone && entry.is_expired();
  if (ref == kNone || expired || !same_request(entry, key)) {
    count_lookup(&reader, key.stamp, nullptr, lookup);
    handle.give_back();
    if (expired) try_expire(key);
    return pin;
  }
  count_lookup(&reader, key.stamp, &entry, lookup);
  if (reader.record_use(ref) >= kDrainAt) [[unlikely]]
    try_drain(reader);
  pin.store_ = this;
  pin.entry_ = &entry;
  pin.reader_ = &handle;
  pin.token_.entry = ref;
  if (lookup.lend) {
    if (Pin lent = share(pin)) pin = std::move(lent);
  }
  return pin;
}

[[gnu::noinline]] Pin Store::find_with_another_reader(const Key& key, Lookup lookup) {
  ReaderPool::Handle* handle = readers_.borrow_any();
  if (handle == nullptr) return find_with_lock(key, lookup);
  // This thread's earlier uses are in another ring, and must be applied before its next ones.
  if (const LockGuard lock(lock_, StoreLock::Wait::kNever); lock) state_.drain_all();
  return find_with(*handle, key, lookup);
}

Pin Store::find_with_lock(const Key& key, Lookup lookup) {
  Pin pin;
  if (const LockGuard lock(lock_); lock) {
    const Ref ref = find_live(key);
    if (ref != kNone && (!state_.pins().full() || membership_.reclaim_dead_pins())) {
      state_.drain_all();
      state_.use({&ref, 1});
      attach(pin, ref, lookup.lend);
    }
  }
  if (pin && !same_request(*pin.entry_, key)) pin = {};
  count_lookup(nullptr, key.stamp, pin ? pin.entry_ : nullptr, lookup);
  return pin;
}

// `reader` may be null, and `hit` is null for a miss.
void Store::count_lookup(Reader* reader, const Stamp& stamp, const Entry* hit, Lookup lookup) {
  if (!(hit != nullptr ? lookup.count_hit : lookup.count_miss)) return;
  const auto count_in = [&](auto& counters, auto add) {
    add(hit != nullptr ? counters.hits : counters.misses, 1);
    if (hit != nullptr) add(counters.saved_ns, cost_of(*hit));
  };
  Reader::Tally* tally = reader == nullptr ? nullptr : reader->tally_of(stamp.model_slot);
  if (tally != nullptr) [[likely]] {
    count_in(*tally, Reader::Tally::add);
  } else {
    count_in(state_.counters(stamp.model_slot), add_atomically);
  }
}

[[gnu::noinline]] void Store::try_drain(Reader& reader) {
  if (const LockGuard lock(lock_, StoreLock::Wait::kNever); lock) state_.drain(reader);
}

[[gnu::noinline]] void Store::try_expire(const Key& key) {
  if (const LockGuard lock(lock_, StoreLock::Wait::kNever); lock) find_live(key);
}

// Evicts the key's entry if it has expired.
Ref Store::find_live(const Key& key) {
  const Ref ref = is_valid(key.stamp) ? state_.index().find(key.digest) : kNone;
  if (ref == kNone || !state_.entry(ref).is_expired()) return ref;
  state_.evict(ref);
  return kNone;
}

void Store::attach(Pin& pin, Ref ref, bool lend) {
  pin.token_ = membership_.pin(ref, lend && membership_.can_lend());
  pin.entry_ = &state_.entry(ref);
  pin.reader_ = nullptr;
  pin.store_ = this;
}

StoreState::Holes Store::detach(Pin& pin) {
  pin.store_ = nullptr;
  return membership_.unpin(pin.token_);
}

[[gnu::noinline]] Pin Store::share(const Pin& pin) {
  Pin shared;
  const LockGuard lock(lock_);
  if (lock && membership_.can_lend() && pin.entry_->state != Entry::State::kRetired) {
    attach(shared, pin.token_.entry, true);
  }
  return shared;
}

[[gnu::noinline]] void Store::release(Pin& pin) {
  if (const LockGuard lock(lock_); lock) {
    detach(pin);
  } else {
    membership_.unpin_later(pin.token_);
  }
}

// A block's offset and size do not change while its entry is in use, so this takes no lock.
ArenaBlock Store::arena_block_of(const Pin& pin) {
  const Ref block = pin.entry_->arena_block;
  if (block == kNone) return {};
  return {.offset = (block - state_.arena().begin()) * kArenaGranule,
          .size = state_.arena().size_of(block) * kArenaGranule};
}

void Store::retract(const Key& key, const Pin& pin, Lookup lookup) {
  if (lookup.count_hit) {
    count(key.stamp, &Counters::hits, -1);
    count(key.stamp, &Counters::saved_ns, -cost_of(*pin.entry_));
  }
  if (lookup.count_miss) count(key.stamp, &Counters::misses, 1);
  count(key.stamp, &Counters::errors, 1);
  const LockGuard lock(lock_);
  if (lock && pin.entry_->is_listed()) state_.drop(pin.token_.entry);
}

void Store::note_use(const Key& key) {
  if (UseSet* uses = state_.use_set()) uses->add(key.digest);
}

std::vector<std::uint64_t> Store::take_uses() {
  if (state_.use_set() == nullptr) return {};
  if (const LockGuard lock(lock_); lock) state_.drain_all();
  return state_.use_set()->take();
}

void Store::count_as_hits(const Stamp& stamp, std::uint64_t misses, std::uint64_t cost_ns) {
  count(stamp, &Counters::misses, -misses);
  count(stamp, &Counters::hits, misses);
  count(stamp, &Counters::saved_ns, misses * cost_ns);
}

void Store::count(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t amount) {
  add_atomically(state_.counters(stamp.model_slot).*counter, amount);
}

// Frees the memory that dead processes and finished readers held. Returns whether there was any.
bool Store::reclaim() {
  const bool unpinned = membership_.reclaim_dead_pins();
  if (state_.has_retired()) readers_.clear_dead_hazards();
  return state_.free_retired() || unpinned;
}

Counters Store::stats(std::optional<NameId> model) {
  const std::optional<std::uint16_t> slot = model ? state_.models().find(*model) : std::nullopt;
  if (model && !slot) return {};
  const LockGuard lock(lock_);  // on a timeout, the counters are read without it
  if (lock) reclaim();
  return sum_counters(slot);
}

Counters Store::sum_counters(std::optional<std::uint16_t> slot) {
  // A recount subtracts from the model's counters what a tally has counted. So those are read
  // first, or the sum could be below zero.
  Counters total{};
  if (slot) {
    total += state_.counters(*slot);
  } else {
    for (const ModelStatsTable::Slot& each : state_.models().all()) total += each.counters;
    const Heap& heap = state_.has_arena() ? state_.arena() : state_.heap();
    total.used_bytes =
        (heap.granules() - heap.free_granules()) * (state_.has_arena() ? kArenaGranule : kGranule);
  }
  for (const Reader& reader : state_.readers().active()) {
    reader.add_tallies(total, [&](std::uint16_t each) { return !slot || each == *slot; });
  }
  return total;
}

}  // namespace servecore
