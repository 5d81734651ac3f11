// A sample of the requests that a store serves, on its way to a recorder. A request is a hit or an
// insert. It is in the sample if the top `sample_shift` bits of its key are zero, so a key's
// requests are all in, or all out.
//
// Whoever holds the store's lock adds requests. The recorder takes them, and needs no lock. Each
// field is valid after every write, so a kill can only repeat or lose a few requests.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "core/base/atomic.h"
#include "core/store/entry.h"

namespace servecore {

// This is also the layout in a trace file. See cache/trace/format.py.
struct TraceRecord {
  std::uint64_t key;
  std::uint32_t granules;  // that the entry takes
  float cost_ns;
  std::uint32_t at_ms;   // since the recording began
  std::uint32_t ttl_ms;  // what is left of it, or zero for no limit
  std::uint32_t model;
  std::uint32_t cost_is_stated;
};

class TraceRing {
 public:
  // These cover the requests outside the sample too.
  struct Totals {
    std::uint64_t requests;
    double cost_ns;
    std::uint64_t lost;  // requests that found the ring full, and are not in the other two
  };

  // The ring fills an entry's body.
  explicit TraceRing(Entry& entry)
      : state_(reinterpret_cast<State*>(entry.body().data())),
        records_(reinterpret_cast<TraceRecord*>(state_ + 1),
                 (entry.body_size - sizeof(State)) / sizeof(TraceRecord)) {}

  void reset() { *state_ = {.started_ns = now_ns()}; }

  // `now` is the time in nanoseconds. `granules()` is called only for a request in the sample.
  void add(const Entry& entry, bool cost_is_stated, std::uint64_t now, auto granules) {
    State& state = *state_;
    Totals& totals = state.totals;
    if (state.added - load(state.taken, std::memory_order_acquire) == records_.size()) {
      return store(totals.lost, totals.lost + 1, std::memory_order_relaxed);
    }
    store(totals.requests, totals.requests + 1, std::memory_order_relaxed);
    store(totals.cost_ns, totals.cost_ns + entry.cost_ns, std::memory_order_relaxed);
    const std::uint64_t key = entry.digest.low;  // an invalidation makes it another key
    if (key > UINT64_MAX >> load(state.sample_shift, std::memory_order_relaxed)) return;
    const std::uint64_t left_ns = entry.expires_ns > now ? entry.expires_ns - now : 0;
    records_[state.added % records_.size()] = {
        .key = key,
        .granules = granules(),
        .cost_ns = entry.cost_ns,
        .at_ms = in_ms(now - state.started_ns),
        .ttl_ms = entry.expires_ns == 0 ? 0 : in_ms(left_ns + kMs),
        .model = entry.model_slot,
        .cost_is_stated = cost_is_stated ? 1U : 0U};
    store(state.added, state.added + 1, std::memory_order_release);
  }

  // These are for the recorder.
  void set_sample_shift(unsigned shift) { store(state_->sample_shift, shift); }

  // How far the ring has been filled. Without the lock, the two may differ by a few requests.
  struct Mark {
    std::uint64_t added;
    Totals totals;
  };

  [[nodiscard]] Mark mark() const {
    const Totals& totals = state_->totals;
    return {.added = load(state_->added),
            .totals = {.requests = load(totals.requests),
                       .cost_ns = load(totals.cost_ns),
                       .lost = load(totals.lost)}};
  }

  std::vector<TraceRecord> take_until(const Mark& mark) {
    std::vector<TraceRecord> taken;
    taken.reserve(mark.added - state_->taken);
    for (std::uint64_t next = state_->taken; next != mark.added; ++next) {
      taken.push_back(records_[next % records_.size()]);
    }
    store(state_->taken, mark.added, std::memory_order_release);
    return taken;
  }

 private:
  static constexpr std::uint64_t kMs = 1'000'000;

  static std::uint32_t in_ms(std::uint64_t ns) {
    return static_cast<std::uint32_t>(std::min<std::uint64_t>(ns / kMs, UINT32_MAX));
  }

  struct alignas(kGranule) State {
    std::uint64_t started_ns = 0;
    std::uint64_t added = 0;
    std::uint64_t taken = 0;
    unsigned sample_shift = 0;
    Totals totals{};
  };

  State* state_;
  std::span<TraceRecord> records_;
};

}  // namespace servecore
