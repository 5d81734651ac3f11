// What every tier does for each key, a batch at a time: name it, seal its response, verify a value
// that was fetched, and keep that in memory. Python moves the bytes.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "bind/python/c_api.h"
#include "bind/tiers/sealer.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// One tier of one store, in this process.
struct TierCodec {
  py::object store_owner;
  cuda::DeviceStore* store;
  Sealer sealer;
  std::uint64_t default_ttl_ns;  // in memory, for a value that has no TTL
  std::atomic<std::uint64_t> lookups = 0;
  std::atomic<std::uint64_t> hits = 0;
  std::atomic<std::uint64_t> errors = 0;
};

// Asks one tier for keys that the store has already counted as misses. The keys have one stamp.
// Only one thread uses a lookup at a time.
class TierLookup {
 public:
  struct Found {
    py::handle key;
    Bytes encoding;
    Store::Lifetime lifetime;  // with the TTL that remains
  };

  TierLookup(std::shared_ptr<TierCodec> tier, std::span<const py::object> keys);

  [[nodiscard]] std::size_t size() const { return wanted_.size(); }
  [[nodiscard]] std::int64_t name(std::size_t index) const { return wanted_[index].name; }
  [[nodiscard]] const Stamp& stamp() const { return wanted_.front().key->stamp; }
  [[nodiscard]] const TierCodec& tier() const { return *tier_; }

  // The store's position in the disk's log when the lookup began.
  [[nodiscard]] std::uint64_t log_position() const { return log_position_; }

  // These two ignore a value that has expired or has other tokens. They return how many values were
  // damaged, for the caller to count.
  //
  // `values` has any number of sealed values, end to end. Their TTLs run on the wall clock.
  std::uint64_t open_all(const py::bytes& values, const py::bytes& tokens);
  // The value for one key, which the tier will hold for `left_ns` more.
  std::uint64_t open(std::size_t index, const py::bytes& value, const py::bytes& tokens,
                     std::int64_t left_ns);

  void count_errors(std::uint64_t count);

  // Calls `use(found)` for each value. It returns how many misses the value answers, or nullopt if
  // the value is unreadable. The value is then stored in memory, and those misses become hits.
  // Returns their total.
  template <class Use>
  std::uint64_t keep(Use use) {
    std::uint64_t total = 0;
    for (Wanted& wanted : wanted_) {
      if (!wanted.found) continue;
      const std::optional<std::uint64_t> misses = use(*wanted.found);
      if (!misses) count_errors(1);
      if (misses.value_or(0) == 0) {
        wanted.found.reset();
        continue;
      }
      insert(*wanted.key, *wanted.found, *misses);
      total += *misses;
    }
    return total;
  }

  // Each value that keep() stored, as (key, encoding, TTL, cost).
  [[nodiscard]] py::list kept() const;

 private:
  struct Wanted {
    py::object owner;
    const Key* key;
    std::int64_t name;
    std::optional<Found> found;
  };

  Wanted* find(std::int64_t name);
  bool verify(Wanted& wanted, const SealedHeader& header, Bytes encoding, Bytes tokens,
              std::int64_t left_ns) const;
  void insert(const Key& key, const Found& found, std::uint64_t misses);

  std::shared_ptr<TierCodec> tier_;
  std::uint64_t log_position_;
  std::uint64_t started_ns_;
  std::vector<Wanted> wanted_;
  std::size_t next_ = 0;  // values usually come in the order of the keys
  std::vector<std::pair<std::int64_t, std::size_t>> by_name_;  // sorted, once they do not
  std::vector<py::bytes> buffers_;                             // which the encodings point into
};

std::int64_t wall_clock_ns();

}  // namespace servecore::bind
