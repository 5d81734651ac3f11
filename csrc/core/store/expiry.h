// Finds expired entries in constant time, so that they are evicted before live ones.
//
// Entries with about the same TTL share a list, in the order in which they were stored. That is
// their order of expiry if their TTLs are equal, so only the oldest of each list is examined. TTLs
// in one list differ by less than half, which bounds how long an expired entry can wait behind a
// live one. Nothing here locks or commits.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/base/log_bucket.h"
#include "core/store/entry_list.h"

namespace servecore {

class ExpiryLists {
 public:
  static constexpr unsigned kClasses = 64;

  // All zeros is empty.
  struct State {
    std::uint64_t next_ns;  // no list's oldest entry expires before this; zero if all are empty
    std::array<ListEnds, kClasses> lists;
  };

  ExpiryLists(Base base, State& state) : base_(base), state_(&state) {}

  // Two classes to each doubling, from 2 ms to 78 days.
  static std::uint8_t class_of(std::uint64_t ttl_ns) {
    const std::uint64_t ms = std::max<std::uint64_t>(ttl_ns >> 20U, 2);
    return std::min(log_bucket(ms) - log_bucket(2), kClasses - 1);
  }

  void add(Ref ref) {
    const Entry& entry = base_.at<Entry>(ref);
    if (entry.expires_ns == 0) return;
    list_of(entry).push(ref);
    if (state_->next_ns == 0 || entry.expires_ns < state_->next_ns) {
      base_.set(state_->next_ns, entry.expires_ns);
    }
  }

  void remove(Ref ref) {
    const Entry& entry = base_.at<Entry>(ref);
    if (entry.expires_ns != 0) list_of(entry).remove(ref);
  }

  // Returns kNone if no list's oldest entry has expired. Requires: no transaction is open.
  Ref find_expired() {
    if (state_->next_ns == 0) return kNone;
    const std::uint64_t now = now_ns();
    if (now < state_->next_ns) return kNone;
    std::uint64_t next_ns = 0;
    for (const ListEnds& list : state_->lists) {
      if (list.oldest == kNone) continue;
      const std::uint64_t expires_ns = base_.at<Entry>(list.oldest).expires_ns;
      if (expires_ns <= now) return list.oldest;
      if (next_ns == 0 || expires_ns < next_ns) next_ns = expires_ns;
    }
    state_->next_ns = next_ns;
    return kNone;
  }

 private:
  [[nodiscard]] EntryList<&Entry::by_expiry> list_of(const Entry& entry) const {
    return {base_, state_->lists[entry.ttl_class]};
  }

  Base base_;
  State* state_;
};

}  // namespace servecore
