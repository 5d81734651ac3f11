// Numbered requests whose responses can be checked, and the invariants of the structures.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "check.h"
#include "core/eviction/learned.h"
#include "core/store.h"

using namespace servecore;

inline constexpr std::size_t kKiB = 1024;

inline Secret test_secret() {
  Secret secret;
  for (std::size_t i = 0; i < secret.size(); ++i) secret[i] = std::byte((i * 167) + (i >> 3U));
  return secret;
}

// Backs a shared store.
struct MemoryFile {
  explicit MemoryFile(std::size_t bytes) { CHECK(fd >= 0 && ftruncate(fd, bytes) == 0); }
  ~MemoryFile() { close(fd); }
  int fd = memfd_create("store", 0);
};

inline const PolicyType* test_policy = &kLru;

// Registers a test twice. Its stores must be made with *test_policy.
#define TEST_EACH_POLICY(name)           \
  static void name();                    \
  TEST(name##_with_the_learned_policy) { \
    test_policy = &kLearned;             \
    name();                              \
  }                                      \
  TEST(name)

// Request `number` belongs to one of three models, and is answered by bytes of that number.
class Request {
 public:
  Request(Store& store, std::uint64_t number, NameId version = 7) : store_(store) {
    const Stamp stamp = store.stamp({.model = model_of(number), .version = version, .function = 9});
    words_ = {number, stamp.epoch};
    const Bytes bytes = std::as_bytes(std::span(words_));
    key = {.digest = store.digest(bytes), .request = bytes, .stamp = stamp};
    if (share_a_bucket) key.digest.low = 0;
  }
  Request(const Request&) = delete;

  // Puts every request in one bucket of the index, so that most entries are chained.
  static inline bool share_a_bucket = false;

  static NameId model_of(std::uint64_t number) { return (1 + (number % 3)) * 0x3779B1U * 257; }

  bool put(std::size_t size, Store::Lifetime lifetime = {}) {
    Store::Reservation reservation = store_.reserve(key, 3, size);
    if (!reservation.pin) return reservation.held;
    std::ranges::fill(reservation.pin.head(), filler());
    std::ranges::fill(reservation.pin.body(), filler());
    return store_.publish(key, std::move(reservation.pin), lifetime);
  }

  Pin get(bool lend = false) {
    Pin pin = store_.find(key, {.lend = lend});
    if (pin) CHECK(is_filled_with(pin, filler()));
    return pin;
  }

  [[nodiscard]] std::byte filler() const { return std::byte(words_[0] + (words_[1] * 31)); }

  static bool is_filled_with(const Pin& pin, std::byte filler) {
    const auto body = pin.body();
    return pin.head()[0] == filler && reinterpret_cast<std::uintptr_t>(body.data()) % 64 == 0 &&
           (body.empty() ||
            (body[0] == filler && std::memcmp(body.data(), body.data() + 1, body.size() - 1) == 0));
  }

  Key key;

 private:
  Store& store_;
  std::array<std::uint64_t, 2> words_;
};

// Returns the blocks that are in use.
inline std::set<Ref> check_heap(const Allocator& heap, const FreeLists& lists, Base base, Ref first,
                                std::uint64_t total) {
  std::set<Ref> used;
  std::set<Ref> holes;
  std::uint64_t covered = 0;
  std::uint64_t free = 0;
  for (Ref block = first, previous = kNone; block != kNone; block = heap.after(block)) {
    CHECK(heap.size_of(block) > 0 && heap.before(block) == previous);
    CHECK(!(heap.is_free(block) && holes.contains(previous)));
    (heap.is_free(block) ? holes : used).insert(block);
    covered += heap.size_of(block);
    free += heap.is_free(block) ? heap.size_of(block) : 0;
    previous = block;
  }
  CHECK(covered == total && free == heap.free_granules());

  for (unsigned level = 0; level < FreeLists::kLevels; ++level) {
    CHECK(((lists.level_bits >> level) & 1U) == (lists.step_bits[level] != 0));
    for (unsigned step = 0; step < FreeLists::kSteps; ++step) {
      CHECK(((lists.step_bits[level] >> step) & 1U) == (lists.heads[level][step] != kNone));
      const std::uint64_t width = level == 0 ? 1 : 1U << (level - 1);
      const std::uint64_t smallest = level == 0 ? step : (32 + step) * width;
      Ref previous = kNone;
      for (Ref hole = lists.heads[level][step]; hole != kNone;
           hole = base.at<Tag>(hole).next_free) {
        CHECK(holes.erase(hole) == 1 && base.at<Tag>(hole).previous_free == previous);
        CHECK(base.at<Tag>(hole).size >= smallest && base.at<Tag>(hole).size < smallest + width);
        previous = hole;
      }
    }
  }
  CHECK(holes.empty());
  return used;
}

// Returns the entries of a list, and checks the links in both directions.
template <Links Entry::* kLinks>
std::set<Ref> check_list(const StoreState& state, const ListEnds& ends) {
  std::set<Ref> found;
  Ref older = kNone;
  for (Ref ref = ends.oldest; ref != kNone; ref = (state.entry(ref).*kLinks).newer) {
    CHECK(found.insert(ref).second &&
          (state.entry(ref).*kLinks).older == std::exchange(older, ref));
  }
  CHECK(ends.newest == older);
  return found;
}

// Checks the invariants at the top of core/store/state.h.
inline void check_invariants(Store& store) {
  StoreState& state = store.state();
  const StoreState::Header& header = state.header();
  const std::set<Ref> used =
      check_heap(state.heap(), header.free_lists, store.region().base(), state.heap().begin(),
                 state.heap().end() - state.heap().begin());
  std::map<Ref, std::uint32_t> pins;
  std::uint32_t records = 0;
  for (const PinTable::Record& record : state.pins().records()) {
    if (record.entry == kNone) continue;
    CHECK(used.contains(record.entry));
    ++pins[record.entry];
    ++records;
  }
  const std::set<Ref> retired = check_list<&Entry::by_model>(state, header.retired);
  CHECK(records == header.pins.used && pins.size() + retired.size() == header.held_blocks);

  std::set<Ref> listed;
  std::set<Ref> with_ttl;
  std::map<const NameCounts::Cell*, std::uint64_t> names;
  std::uint64_t held_granules = 0;
  for (const Ref ref : used) {
    const Entry& entry = state.entry(ref);
    CHECK(entry.pins == pins[ref] && (entry.is_listed() || entry.is_held()));
    CHECK(retired.contains(ref) == (entry.state == Entry::State::kRetired));
    held_granules += entry.is_held() ? entry.tag.size : 0;
    if (!entry.is_listed()) continue;
    CHECK(state.index().find(entry.digest) == ref);
    listed.insert(ref);
    if (entry.expires_ns != 0) with_ttl.insert(ref);
    for (const NameId name : {entry.scope.model, entry.scope.version, entry.scope.function}) {
      const NameCounts::Cell& cell = state.name_counts().of(name);
      CHECK(cell.model_slot == entry.model_slot || cell.model_slot == NameCounts::kSeveralModels);
      ++names[&cell];
    }
  }
  CHECK(header.trace == kNone || (used.contains(header.trace) && !listed.contains(header.trace)));
  CHECK(held_granules == header.held_granules);
  for (const auto& [cell, count] : names) CHECK(cell->names == count);

  std::set<Ref> by_expiry;
  for (const ListEnds& ends : header.expiry.lists) {
    by_expiry.merge(check_list<&Entry::by_expiry>(state, ends));
  }
  std::set<Ref> by_model;
  for (const ModelStatsTable::Slot& model : state.models().all()) {
    std::set<Ref> entries = check_list<&Entry::by_model>(state, model.entries);
    std::uint64_t bytes = 0;
    for (const Ref ref : entries) bytes += state.entry(ref).tag.size * kGranule;
    CHECK(entries.size() == model.counters.entries && bytes == model.counters.used_bytes);
    by_model.merge(entries);
  }
  // A policy that samples must come round to every entry.
  std::vector<Ref> sample(listed.size() + 64);
  std::set<Ref> sampled;
  for (std::size_t round = 0; round <= listed.size() && (round == 0 || sampled != listed);
       ++round) {
    sampled.insert(sample.data(), sample.data() + state.policy().candidates(sample));
  }
  CHECK(sampled == listed);
  CHECK(by_expiry == with_ttl && by_model == listed);
}
