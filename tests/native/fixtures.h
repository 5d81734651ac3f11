// Numbered requests whose responses can be checked, and the invariants of the structures.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "check.h"
#include "core/store.h"

using namespace servecore;

inline constexpr std::size_t kKiB = 1024;

inline Secret test_secret() {
  Secret secret;
  for (std::size_t i = 0; i < secret.size(); ++i) secret[i] = std::byte((i * 167) + (i >> 3U));
  return secret;
}

// Request `number` belongs to one of three models, and is answered by bytes of that number.
class Request {
 public:
  Request(Store& store, std::uint64_t number) : store_(store) {
    const Stamp stamp = store.stamp({.model = model_of(number), .version = 7, .function = 9});
    words_ = {number, stamp.epoch};
    const Bytes bytes = std::as_bytes(std::span(words_));
    key = {.digest = store.digest(bytes), .request = bytes, .stamp = stamp};
  }
  Request(const Request&) = delete;

  static NameId model_of(std::uint64_t number) { return (1 + (number % 3)) * 0x3779B1U * 257; }

  bool put(std::size_t size) {
    Store::Reservation reservation = store_.reserve(key, 3, size);
    if (!reservation.pin) return reservation.held;
    std::ranges::fill(reservation.pin.head(), filler());
    std::ranges::fill(reservation.pin.body(), filler());
    return store_.publish(key, std::move(reservation.pin), {});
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

// Checks the invariants at the top of core/store/state.h.
inline void check_invariants(Store& store) {
  StoreState& state = store.state();
  const StoreState::Header& header = state.header();
  const std::set<Ref> used =
      check_heap(state.heap(), header.free_lists, store.region().base(), state.heap().begin(),
                 state.heap().end() - state.heap().begin());
  std::map<Ref, std::uint32_t> pins;
  for (const PinTable::Record& record : state.pins().records()) {
    if (record.entry != kNone) ++pins[record.entry];
  }
  CHECK(pins.size() == header.pinned_blocks);

  std::set<Ref> listed;
  std::uint64_t pinned_granules = 0;
  for (const Ref ref : used) {
    const Entry& entry = state.entry(ref);
    CHECK(entry.pins == pins[ref] && (entry.listed || entry.pins > 0));
    pinned_granules += entry.pins > 0 ? entry.tag.size : 0;
    if (!entry.listed) continue;
    CHECK(state.index().find(entry.digest) == ref);
    listed.insert(ref);
  }
  CHECK(pinned_granules == header.pinned_granules);

  std::set<Ref> by_recency;
  for (Ref ref = state.least_recent(); ref != kNone; ref = state.entry(ref).by_recency.newer) {
    CHECK(by_recency.insert(ref).second);
  }
  std::set<Ref> by_model;
  for (const ModelStatsTable::Slot& model : state.models().all()) {
    Counters found{};
    for (Ref ref = model.entries.oldest; ref != kNone; ref = state.entry(ref).by_model.newer) {
      CHECK(by_model.insert(ref).second);
      ++found.entries;
      found.used_bytes += state.entry(ref).tag.size * kGranule;
    }
    CHECK(found.entries == model.counters.entries && found.used_bytes == model.counters.used_bytes);
  }
  CHECK(by_recency == listed && by_model == listed);
}
