// A byte-bounded map from request digests to encoded responses. It is thread-safe, and several
// processes can share one.
//
// A get is find, read, release, and takes no lock: a hazard pointer keeps the entry in place. A put
// is reserve, fill, publish. It takes the lock for the bookkeeping, and fills under a pin.
//
// A key carries the epoch of its scope. Once any name in the scope is invalidated, that key can
// neither find nor store anything. So a slow miss cannot store the old model's answer after a swap.
//
// If a shared store's lock times out, a put is rejected, a request to borrow gets a copy, and the
// operations that remove entries throw LockTimeout.
//
// The members are defined in store.cc (lookups and counters), store_put.cc and store_removal.cc.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/eviction/lru.h"
#include "core/eviction/placement.h"
#include "core/hash/digest.h"
#include "core/memory/region.h"
#include "core/shared/fork_handler.h"
#include "core/shared/membership.h"
#include "core/shared/process_locks.h"
#include "core/shared/reader_pool.h"
#include "core/shared/store_lock.h"
#include "core/store/state.h"

namespace servecore {

// A scope, with the epoch that it had when the stamp was made.
struct Stamp {
  Scope scope;
  std::uint16_t model_slot;
  bool skips_disk = false;  // the answer may depend on something that is not in the key
  Epoch epoch;
  Epoch checked_at;  // the store's latest epoch at that moment
};

// Mixes a local epoch into a request's digest, so that each epoch has different keys. Applying it
// again restores the plain digest, which is the same on every host.
constexpr Digest with_epoch(Digest digest, Epoch epoch) {
  return {.low = digest.low ^ (epoch * 0x9E3779B97F4A7C15U), .high = digest.high};
}

struct Key {
  Digest digest;  // must cover the stamp's scope and epoch
  Bytes request;  // stored, and compared byte for byte; may be empty
  Stamp stamp;
};

class Store;

// The file that holds a shared store. Its size is the store's `bytes`. The store does not use the
// last kTrailerBytes, which are for the caller.
struct Segment {
  static constexpr std::size_t kTrailerBytes = 256;

  int fd = -1;         // -1 for a private store
  bool is_new = true;  // the file is all zeros, and must be initialised
};

struct ReserveOptions {
  std::size_t arena_size = 0;  // requires a store with an arena
  bool count_rejection = true;
};

// In bytes from the start of the arena.
struct ArenaBlock {
  std::size_t offset;
  std::size_t size;
};

// Keeps an entry's bytes in place, even once it is evicted, by a hazard pointer or by a record in
// the pin table. Must not outlive its store. Unless it is lent, it should be released soon.
class Pin {
 public:
  Pin() = default;
  Pin(Pin&& other) noexcept
      : store_(std::exchange(other.store_, nullptr)),
        entry_(other.entry_),
        reader_(other.reader_),
        token_(other.token_) {}
  Pin& operator=(Pin&& other) noexcept {
    Pin(std::move(other)).swap(*this);
    return *this;
  }
  ~Pin();

  explicit operator bool() const { return store_ != nullptr; }

  // Writable only between reserve() and publish().
  [[nodiscard]] std::span<std::byte> head() const { return entry_->head(); }
  [[nodiscard]] std::span<std::byte> body() const { return entry_->body(); }

  // Whether the pin may back a borrowed view: it may be kept indefinitely, and released by any
  // thread.
  [[nodiscard]] bool lent() const { return token_.lent; }

  // Only a hint. Requires: the pin is not empty.
  [[nodiscard]] bool release_would_wait() const;

 private:
  friend class Recording;
  friend class Store;

  void swap(Pin& other) noexcept {
    std::swap(store_, other.store_);
    std::swap(entry_, other.entry_);
    std::swap(reader_, other.reader_);
    std::swap(token_, other.token_);
  }

  Store* store_ = nullptr;
  Entry* entry_ = nullptr;
  ReaderPool::Handle* reader_ = nullptr;  // if it has one, only `entry` of the token is set
  PinToken token_;
};

class Store {
 public:
  struct Lookup {
    bool lend = false;  // ask for a lent pin; granted while the pin table has room
    bool count_hit = true;
    bool count_miss = true;
  };

  struct Reservation {
    Pin pin;            // empty if the put was rejected, or if `held` is set
    bool held = false;  // the store already has a response for the key
  };

  struct Lifetime {
    std::uint64_t ttl_ns = 0;     // zero: no limit
    std::uint64_t cost_ns = 0;    // added to saved_ns by each hit
    bool cost_is_stated = false;  // by the caller, and not measured
  };

  // Throws std::invalid_argument unless the sizes are from StoreState::kMinBytes to kMaxBytes. The
  // caller allocates the arena. The store only decides which entry has which part of it.
  Store(std::size_t bytes, const Secret& secret, std::size_t arena_bytes = 0, Segment segment = {},
        const PolicyType& policy = kLru);

  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] const Secret& secret() const { return secret_; }
  [[nodiscard]] const DigestPath& digest_path() const { return digest_path_; }
  [[nodiscard]] Digest digest(Bytes bytes) const {
    return digest_path_.whole(bytes.data(), bytes.size(), secret_.data());
  }

  // The most that one entry can take of the region and of the arena. These take no lock.
  [[nodiscard]] std::size_t max_entry_size() const { return state_.heap_bytes(); }
  [[nodiscard]] std::size_t max_arena_size() const { return state_.arena_bytes(); }

  // A random number that identifies the store. It is the same in every process that shares it.
  [[nodiscard]] std::uint64_t id() const { return state_.header().store_id; }

  // Stamps and epochs take no lock.
  Stamp stamp(const Scope& scope);

  // Rises with every invalidation.
  [[nodiscard]] Epoch latest_epoch() const {
    return state_.header().latest_epoch.load(std::memory_order_acquire);
  }

  // True if nothing at all was invalidated since the stamp was made.
  [[nodiscard]] bool is_latest(const Stamp& stamp) const {
    return stamp.checked_at == latest_epoch();
  }

  // True if no name in the stamp's scope was invalidated since the stamp was made.
  [[nodiscard]] bool is_valid(const Stamp& stamp) const {
    return is_latest(stamp) || state_.epoch_of(stamp.scope) == stamp.epoch;
  }

  // Start fetching a key's bucket and, once that has arrived, its entry.
  void prefetch(const Digest& digest) const { state_.index().prefetch(digest); }
  void prefetch_entry(const Digest& digest) const { state_.index().prefetch_entry(digest); }

  // Whether an operation that needs the lock would probably have to wait for it.
  [[nodiscard]] bool is_locked() const { return lock_.is_held(); }

  // Returns an empty pin on a miss. It waits for the lock only to lend, or if every Reader is
  // taken.
  Pin find(const Key& key, Lookup lookup);

  // Returns a second, lent pin on the same entry, or an empty pin if it cannot be lent.
  Pin share(const Pin& pin);

  // The entry's block of the arena. Its size is zero if the entry has none.
  ArenaBlock arena_block_of(const Pin& pin);

  // For a hit that could not be decoded: removes the entry, and counts an error and a miss in place
  // of the hit.
  void retract(const Key& key, const Pin& pin, Lookup lookup);

  // Allocates an entry for the caller to fill, evicting others if necessary. A rejected reservation
  // evicts nothing, unless other threads took the room that it was clearing. Dropping the pin
  // without publishing frees the entry.
  Reservation reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                      ReserveOptions options = {});

  // Makes a filled reservation visible to lookups. Returns whether the store now has a response for
  // the key. With `if_at`, the put is rejected unless that is still the log position.
  bool publish(const Key& key, Pin pin, Lifetime lifetime, std::optional<std::uint64_t> if_at = {});

  bool erase(const Key& key);
  std::size_t evict(std::size_t count);

  // Makes every key and entry with this name in its scope stale, at once. With nullopt, makes all
  // of them stale.
  void invalidate(std::optional<NameId> name);

  // Removes the entries that invalidate(name) made stale, a few at a time, so that other writers
  // are not kept waiting. It visits no entry if the name has none.
  void sweep(std::optional<NameId> name);

  // The number of the last record that was replayed from the disk tier's log, or zero.
  [[nodiscard]] std::uint64_t log_position() const { return state_.header().log_position; }

  // These do nothing and return false unless the log position is `from`. So the processes of a
  // shared store replay each record once. `digest` has no epoch in it.
  bool replay_invalidation(std::uint64_t from, std::uint64_t to, std::optional<NameId> name);
  bool replay_deletion(std::uint64_t from, std::uint64_t to, const Scope& scope, Digest digest);

  // See UseSet. track_uses() requires that nothing else in this process is using the store yet.
  void track_uses() { state_.track_uses(); }
  void note_use(const Key& key);
  std::vector<std::uint64_t> take_uses();

  // Recounts misses as hits, because a tier had the response.
  void count_as_hits(const Stamp& stamp, std::uint64_t misses, std::uint64_t cost_ns);

  void count(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t amount);

  // The counters of one model, or with nullopt the totals. The total `used_bytes` includes entries
  // that are evicted but still in use.
  Counters stats(std::optional<NameId> model);

  // The same for a model's slot. It takes no lock, and reclaims nothing first.
  Counters sum_counters(std::optional<std::uint16_t> slot);

  // The slots of the models, and their names.
  [[nodiscard]] std::size_t model_slots() { return state_.models().all().size(); }
  [[nodiscard]] const ModelNames& model_names() const { return state_.model_names(); }

  [[nodiscard]] bool is_shared() const { return membership_.is_shared(); }
  ProcessLocks& process_locks() { return process_locks_; }

  // For tests. state() requires the lock, or that nothing else is using the store.
  StoreLock& lock() { return lock_; }
  Membership& membership() { return membership_; }
  ForkHandler& fork_handler() { return fork_handler_; }
  StoreState& state() { return state_; }

 private:
  friend class Pin;
  friend class Recording;

  static bool same_request(Entry& entry, const Key& key) {
    return same_bytes(entry.request(), key.request);
  }

  Pin find_with(ReaderPool::Handle& handle, const Key& key, Lookup lookup);
  Pin find_with_another_reader(const Key& key, Lookup lookup);
  Pin find_with_lock(const Key& key, Lookup lookup);
  void count_lookup(Reader* reader, const Stamp& stamp, const Entry* hit, Lookup lookup);
  void try_drain(Reader& reader);
  void try_expire(const Key& key);
  void release(Pin& pin);

  // These require the lock. Those that take its guard may release it, and may fail to retake it.
  Ref find_live(const Key& key);
  void attach(Pin& pin, Ref ref, bool lend);
  StoreState::Holes detach(Pin& pin);
  bool reclaim();
  bool allocate(LockGuard& lock, std::size_t granules, std::size_t arena_granules, Pin& pin);
  bool wait_until_possible(LockGuard& lock, const Placement& placement);
  Ref make_room(LockGuard& lock, Placement& placement, Pin& pin);
  Ref yield_keeping(LockGuard& lock, const Placement& placement, Ref hole, Pin& pin);
  bool sweep_slot(LockGuard& lock, std::uint16_t model_slot);

  std::size_t capacity_;  // the arena's size if there is one, and otherwise the region's
  Region region_;
  StoreState state_;
  Membership membership_;
  ProcessLocks process_locks_;
  ReaderPool readers_;
  StoreLock lock_;
  ForkHandler fork_handler_;
  std::uint32_t reservations_ = 0;  // guarded by the lock
  DigestPath digest_path_;
  alignas(kGranule) Secret secret_;
};

inline bool Pin::release_would_wait() const { return reader_ == nullptr && store_->is_locked(); }

inline Pin::~Pin() {
  if (store_ == nullptr) return;
  if (reader_ != nullptr) {
    reader_->give_back();
  } else {
    store_->release(*this);
  }
}

}  // namespace servecore
