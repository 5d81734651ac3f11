// A byte-bounded LRU map from request digests to encoded responses, safe from any thread.
//
// The lock covers bookkeeping only. A put is reserve, fill, publish, and a get is find, read,
// release; filling, reading and comparing requests all happen outside the lock, under a pin.
//
// A key carries the epoch of its scope. Once any name in the scope is invalidated, that key can
// neither find nor store anything, so a slow miss cannot land after a model swap.
//
// If a shared store's lock cannot be had, a lookup is a counted miss and a put is rejected, while
// the operations that remove entries throw Stalled.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "core/hash/digest.h"
#include "core/memory/region.h"
#include "core/shared/membership.h"
#include "core/store/state.h"

namespace servecore {

// A scope at one moment.
struct Stamp {
  Scope scope;
  std::uint16_t model_slot;
  Epoch epoch;
  Epoch checked_at;  // the store's latest epoch at that moment
};

// Turns a request's digest, which is the same on every host, into one that no other epoch shares.
// Applied again, it turns it back.
constexpr Digest with_epoch(Digest digest, Epoch epoch) {
  return {.low = digest.low ^ (epoch * 0x9E3779B97F4A7C15U), .high = digest.high};
}

struct Key {
  Digest digest;  // must cover the stamp's scope and epoch
  Bytes request;  // stored, and compared byte for byte; may be empty
  Stamp stamp;
};

class Store;

// A file of the store's size that other processes map too. Its last kTrailerBytes are the caller's.
struct Segment {
  static constexpr std::size_t kTrailerBytes = 256;

  int fd = -1;         // none: the store is private
  bool is_new = true;  // it is all zeros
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

// Keeps an entry's bytes in place, even once it is evicted. Must not outlive its store.
class Pin {
 public:
  Pin() = default;
  Pin(Pin&& other) noexcept
      : store_(std::exchange(other.store_, nullptr)),
        entry_(other.entry_),
        ticket_(other.ticket_) {}
  Pin& operator=(Pin&& other) noexcept {
    Pin(std::move(other)).swap(*this);
    return *this;
  }
  ~Pin();

  explicit operator bool() const { return store_ != nullptr; }

  // Writable only between reserve() and publish().
  [[nodiscard]] std::span<std::byte> head() const { return entry_->head(); }
  [[nodiscard]] std::span<std::byte> body() const { return entry_->body(); }

  // Whether the pin may be kept indefinitely and released by any thread.
  [[nodiscard]] bool lent() const { return ticket_.lent; }

 private:
  friend class Store;

  void swap(Pin& other) noexcept {
    std::swap(store_, other.store_);
    std::swap(entry_, other.entry_);
    std::swap(ticket_, other.ticket_);
  }

  Store* store_ = nullptr;
  Entry* entry_ = nullptr;
  Ticket ticket_;
};

class Store {
 public:
  struct Lookup {
    bool lend = false;  // ask for a lent pin; granted while the pin table has room
    bool count_hit = true;
    bool count_miss = true;
  };

  struct Reservation {
    Pin pin;            // empty if there is nothing to fill
    bool held = false;  // the store already has a response for the key
  };

  struct Lifetime {
    std::uint64_t ttl_ns = 0;   // zero: no limit
    std::uint64_t cost_ns = 0;  // added to saved_ns by each hit
  };

  // Throws std::invalid_argument for a size outside the ledger's limits.
  // The arena is the caller's memory: the store only decides which entry has which part of it.
  Store(std::size_t bytes, const Secret& secret, std::size_t arena_bytes = 0, Segment segment = {});

  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] const Secret& secret() const { return secret_; }
  [[nodiscard]] const DigestPath& digest_path() const { return digest_path_; }
  [[nodiscard]] Digest digest(Bytes bytes) const {
    return digest_path_.whole(bytes.data(), bytes.size(), secret_.data());
  }

  // Random, and the same in every process that shares the store.
  [[nodiscard]] std::uint64_t origin() const { return ledger_.header().origin; }

  Stamp stamp(const Scope& scope);

  // Rises with every invalidation. Takes no lock.
  [[nodiscard]] Epoch latest_epoch() const {
    return ledger_.header().latest_epoch.load(std::memory_order_acquire);
  }

  // True if nothing at all was invalidated since the stamp was made. Takes no lock.
  [[nodiscard]] bool is_latest(const Stamp& stamp) const {
    return stamp.checked_at == latest_epoch();
  }

  // True if nothing in the stamp's scope was invalidated since.
  bool is_alive(const Stamp& stamp);

  void prefetch(const Digest& digest) const { ledger_.index().prefetch(digest); }

  // Returns an empty pin on a miss.
  Pin find(const Key& key, Lookup lookup);

  // Looks up a prefix of `keys` under one lock, and returns its length, which is at least one.
  // Requires: `keys` is not empty, and `pins` has as many pins, all empty.
  std::size_t find(std::span<const Key> keys, std::span<Pin> pins, Lookup lookup);

  // A second, lent pin on the same entry, or an empty one if there is none to lend.
  Pin share(const Pin& pin);

  // Empty if the entry has none.
  ArenaBlock arena_block_of(const Pin& pin);

  // Releases many pins under one lock.
  void release(std::span<Pin> pins);

  // Removes the entry of a hit that proved unreadable, and counts an error and a miss instead.
  void retract(const Key& key, const Pin& pin, Lookup lookup);

  // Makes room for a response. A refusal evicts nothing. Dropping the pin gives the room back.
  Reservation reserve(const Key& key, std::size_t head_size, std::size_t body_size,
                      ReserveOptions options = {});

  // Lists a filled reservation. Returns whether the store now has a response for the key.
  bool publish(const Key& key, Pin pin, Lifetime lifetime);

  // Readies a key for a removal, which must not miss its entry because of a stall: one that was
  // made during a stall gets its scope's present epoch, and a live one is known to be so unlocked.
  Key for_removal(Key key);

  bool erase(const Key& key);
  std::size_t evict(std::size_t count);

  // Makes stale, at once, the keys and entries under a name, or with none all of them.
  void invalidate(std::optional<NameId> name);

  // Removes stale entries a few at a time, so that other threads are not kept waiting. Naming the
  // model, if all are of one, saves visiting the others.
  void sweep(std::optional<NameId> model);

  // Turns counted misses into hits, for an answer that was then found elsewhere.
  void count_as_hits(const Stamp& stamp, std::uint64_t misses, std::uint64_t cost_ns);

  void count(const Stamp& stamp, std::uint64_t Counters::* counter, std::uint64_t amount);

  // The total's used_bytes includes entries that only pins keep.
  Counters stats(std::optional<NameId> model);

  Gate& gate() { return gate_; }

  // For tests, which must hold the lock or be alone.
  Ledger& ledger() { return ledger_; }

 private:
  friend class Pin;

  // These require the lock.
  [[nodiscard]] bool is_current(const Stamp& stamp) const;
  Ref find_live(const Key& key);
  void attach(Pin& pin, Ref ref, bool lend);
  void detach(Pin& pin);
  void look_up(const Key& key, Pin& pin, Lookup lookup);
  Ref allocate(std::size_t granules, std::size_t arena_granules);

  void count_stalled_miss(const Key& key, Lookup lookup);
  bool count_stalled_put(const Key& key);
  void verify(const Key& key, Pin& pin, Lookup lookup);
  void unlist(const Key& key, const Pin& pin);
  void sweep_slot(std::uint16_t model_slot);

  std::size_t capacity_;  // the arena's if there is one, and otherwise the region's
  Region region_;
  Ledger ledger_;
  Gate gate_;
  std::uint32_t reservations_ = 0;  // guarded by the lock
  DigestPath digest_path_;
  alignas(kGranule) Secret secret_;
};

inline Pin::~Pin() {
  if (store_ != nullptr) store_->release({this, 1});
}

}  // namespace servecore
