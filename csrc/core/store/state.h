// The cache's bookkeeping: which entries exist, where they lie, and in what order they were used.
// It lays the region out as
//
//   | header | epochs | models | pins | index | arena's tags | heap of entries |
//
// Invariants:
//  - Every allocated block is an Entry that is listed, pinned or both.
//  - A listed entry is in the index, the recency list and its model's list, and is counted in
//    its model's `entries` and `used_bytes`. No two listed entries have the same digest.
//  - An entry's `pins` is the number of records for it in the pin table. A pinned entry's bytes
//    are never reused.
//
// Every member function requires the lock, unless it says otherwise.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <optional>

#include "core/memory/heap.h"
#include "core/memory/region.h"
#include "core/store/entry_list.h"
#include "core/store/epochs.h"
#include "core/store/index.h"
#include "core/store/model_stats_table.h"
#include "core/store/pin_table.h"

namespace servecore {

class Ledger {
 public:
  static constexpr std::size_t kMinBytes = std::size_t{16} << 10U;
  static constexpr std::size_t kMaxBytes = std::size_t{256} << 30U;  // what a Ref can reach

  // Of everything in the region, the codec's format included. Raise it with any change to those.
  static constexpr int kLayoutVersion = 1;

  struct Header {
    pthread_mutex_t mutex;
    std::uint64_t origin;             // never changes
    std::atomic<Epoch> latest_epoch;  // written under the lock; may be read without it
    Epoch cleared_at;
    std::atomic<bool> changing_epochs;
    ListEnds recency;
    std::uint32_t tick;  // counts uses of entries
    std::uint32_t pinned_blocks;
    std::uint32_t pinned_granules;
    PinTable::State pins;
    FreeLists free_lists;
  };

  // With `format`, the region must be all zeros; without, it must hold a ledger of the same size.
  // An arena takes an eighth of its size from the region, for its tags.
  Ledger(const Region& region, std::size_t arena_bytes, bool format);

  // Needs no lock.
  [[nodiscard]] bool has_arena() const { return arena_.has_value(); }

  [[nodiscard]] Header& header() const { return *header_; }
  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }
  [[nodiscard]] Counters& counters(std::uint16_t slot) const { return models_[slot].counters; }
  [[nodiscard]] ModelList entries_of(std::uint16_t slot) const {
    return {base_, models_[slot].entries};
  }
  [[nodiscard]] const Index& index() const { return index_; }
  [[nodiscard]] const PinTable& pins() const { return pins_; }
  Heap& heap() { return heap_; }
  Heap& arena() { return *arena_; }  // NOLINT(bugprone-unchecked-optional-access): has_arena()
  [[nodiscard]] Ref& owner_of(Ref arena_block) const {
    return base_.at<ArenaTag>(arena_block).entry;
  }
  Models& models() { return models_; }

  [[nodiscard]] Epoch epoch_of(const Scope& scope) const;

  [[nodiscard]] Ref least_recent() const { return recency_.oldest(); }

  void touch(Ref ref) {
    recency_.renew(ref);
    entry(ref).used_at = ++header_->tick;
  }

  // Returns the pin's slot. Requires: !pins().full().
  std::uint32_t pin(Ref ref, PinTable::Holder holder) {
    if (entry(ref).pins++ == 0) {
      ++header_->pinned_blocks;
      header_->pinned_granules += heap_.size_of(ref);
    }
    return pins_.add(ref, holder);
  }

  // Frees the entry if this pin was all that kept it.
  void unpin(std::uint32_t slot) {
    const Ref ref = pins_.remove(slot);
    if (--entry(ref).pins > 0) return;
    --header_->pinned_blocks;
    header_->pinned_granules -= heap_.size_of(ref);
    if (!entry(ref).listed) release(ref);
  }

  // Returns whether any pin's holder matched.
  template <class Matches>
  bool unpin_if(Matches matches) {
    bool any = false;
    const auto records = pins_.records();
    for (std::uint32_t slot = 0; slot < records.size(); ++slot) {
      if (records[slot].holder == 0 || !matches(records[slot].holder)) continue;
      unpin(slot);
      any = true;
    }
    return any;
  }

  // Gives a name, or with none every name, a new epoch.
  void advance_epoch(std::optional<NameId> name);

  // Restores the invariants after a process died at any point while it held the lock, this
  // function included. It trusts only the pin table, so every entry is dropped, but none that is
  // pinned moves. Requires: no arena.
  void rebuild();

  // Makes an entry findable, as the most recently used.
  void list(Ref ref);

  // What freeing an entry leaves in each heap; kNone if it is still pinned, or had no block there.
  struct Holes {
    Ref in_heap = kNone;
    Ref in_arena = kNone;
  };

  // Removes a listed entry.
  Holes drop(Ref ref);

  // As drop(), and counts an eviction, or an expiration if the entry's time had run out.
  Holes evict(Ref ref);

 private:
  struct Plan;
  Ledger(Base base, const Plan& plan);

  Holes release(Ref ref);

  // Of the memory that `size` is about: the arena if there is one.
  [[nodiscard]] std::size_t bytes_of(Ref ref) const;

  Base base_;
  Header* header_;
  Epochs epochs_;
  Models models_;
  PinTable pins_;
  Index index_;
  RecencyList recency_;
  Heap heap_;
  std::optional<Heap> arena_;
};

}  // namespace servecore
