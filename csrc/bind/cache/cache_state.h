// The native state of one servecore.Cache. Any thread may close it while others are in calls. It
// keeps its store and its tiers until the last of those calls has ended.
//
// Each thread counts its own calls, so that a hit writes to nothing that other threads use. A call
// adds to its count and then reads the phase. close() sets the phase and then reads the counts. So
// either the call is refused, or it is seen.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "bind/cache/key_prefix.h"
#include "bind/python/threading.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// Chooses which operations to time, since reading the clock twice would add a fifth to a small hit.
// The first kAlwaysTimedCount are all timed. After that one in kPeriod is, and its time is
// multiplied by kPeriod.
class TimingSampler {
 public:
  // The factor for this operation's time, or zero if it is not to be timed.
  std::uint64_t weight() {
    if (++operations_ <= kAlwaysTimedCount) return 1;
    return operations_ % kPeriod == 0 ? kPeriod : 0;
  }

 private:
  static constexpr std::uint64_t kAlwaysTimedCount = 1024;
  static constexpr std::uint64_t kPeriod = 61;  // prime, so as not to align with a caller's loop

  std::uint64_t operations_ = 0;
};

class CacheState {
 public:
  struct ThreadState {
    Count calls = 0;  // in progress; another thread may end one
    TimingSampler lookups;
    TimingSampler inserts;
    std::array<KeyPrefix, 16> prefixes;
  };

  explicit CacheState(PyObject* self) : self_(self) {}

  // `owner` is the Python Store, and `tiers` the Python Tiers or None.
  void open(py::object owner, py::object tiers, std::uint64_t default_ttl_ns, bool is_exact);
  void close();
  [[nodiscard]] bool is_open() const { return phase_ == Phase::kOpen; }

  // Starts a call, and returns what to pass to leave(). Returns null if the cache is not open.
  [[gnu::always_inline]] ThreadState* enter() {
    ThreadState& thread = this_thread();
    ++thread.calls;
    if (!is_open()) [[unlikely]] {
      leave(thread);
      return nullptr;
    }
    if (sharing_.became_shared()) [[unlikely]]
      defer_refcount(self_);
    return &thread;
  }

  [[gnu::always_inline]] void leave(ThreadState& thread) {
    --thread.calls;
    if (!is_open()) [[unlikely]]
      release_if_idle();
  }

  ThreadState& this_thread() { return threads_.local(); }

  // These require a call in progress. tiers() is null if there are none, or the cache was closed.
  [[nodiscard]] py::handle store_owner() const { return store_owner_; }
  [[nodiscard]] py::handle tiers() const {
    return tiers_ && is_open() ? py::handle(tiers_) : py::handle();
  }

  // These do not change after open().
  cuda::DeviceStore* store = nullptr;
  std::uint64_t store_id = 0;
  std::uint64_t ttl_ns = 0;
  bool exact = false;

 private:
  enum class Phase : std::uint8_t { kNew, kOpen, kClosed, kReleased };

  [[gnu::cold]] void release_if_idle();

  std::atomic<Phase> phase_ = Phase::kNew;
  SharingDetector sharing_;
  PyObject* self_;
  py::object store_owner_;
  py::object tiers_;
  PerThread<ThreadState> threads_;
};

}  // namespace servecore::bind
