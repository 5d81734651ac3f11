// The store's bookkeeping: which entries exist, where they are, and in what order they were used.
// It divides the region as follows:
//
//   | header | epochs | models | pins | index | arena's tags | heap of entries |
//
// Invariants:
//  - Every allocated block is an Entry that is listed, pinned or both.
//  - A listed entry is in the index, the recency list and its model's list, and is counted in its
//    model's `entries` and `used_bytes`. No two listed entries have the same digest.
//  - An entry's `pins` is the number of records for it in the pin table. A pinned entry's bytes are
//    never reused.
//
// Every member function requires the store's lock, unless it says otherwise.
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

class StoreState {
 public:
  static constexpr std::size_t kMinBytes = std::size_t{16} << 10U;
  static constexpr std::size_t kMaxBytes = std::size_t{256} << 30U;  // the range of a Ref

  // The version of everything in the region, including the codec's format. Raise it with any change
  // to those.
  static constexpr int kLayoutVersion = 1;

  struct Header {
    pthread_mutex_t mutex;
    std::uint64_t store_id;             // random, and never changes
    std::atomic<Epoch> latest_epoch;    // written under the lock; may be read without it
    Epoch cleared_at;                   // when every name was last invalidated at once
    std::atomic<bool> changing_epochs;  // tells rebuild() that an invalidation was cut short
    ListEnds recency;
    std::uint32_t tick;  // counts uses of entries
    std::uint32_t pinned_blocks;
    std::uint32_t pinned_granules;
    PinTable::State pins;
    FreeLists free_lists;
  };

  // With `format`, initialises a region that is all zeros. Without it, attaches to a region of the
  // same size that is already initialised. An arena's tags take one byte of the region for every
  // eight of the arena.
  StoreState(const Region& region, std::size_t arena_bytes, bool format);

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
  [[nodiscard]] std::size_t heap_bytes() const { return heap_.granules() * kGranule; }
  [[nodiscard]] std::size_t arena_bytes() const {
    return arena_ ? arena_->granules() * kArenaGranule : 0;
  }
  Heap& heap() { return heap_; }
  Heap& arena() { return *arena_; }  // NOLINT(bugprone-unchecked-optional-access): has_arena()
  [[nodiscard]] Ref& owner_of(Ref arena_block) const {
    return base_.at<ArenaTag>(arena_block).entry;
  }
  ModelStatsTable& models() { return models_; }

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

  // Also frees the entry, if it is unlisted and this was its last pin.
  void unpin(std::uint32_t slot) {
    const Ref ref = pins_.remove(slot);
    if (--entry(ref).pins > 0) return;
    --header_->pinned_blocks;
    header_->pinned_granules -= heap_.size_of(ref);
    if (!entry(ref).listed) release(ref);
  }

  // Releases the pins whose holders match. Returns whether there were any.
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

  // Gives `name` a new epoch. With nullopt, gives every name one.
  void advance_epoch(std::optional<NameId> name);

  // Restores the invariants after a process died while it held the lock, even inside this function.
  // Only the pin table is trusted, so every entry is dropped from the index. Pinned entries keep
  // their memory. Requires: the store has no arena.
  void rebuild();

  // Adds an entry to the index and the lists, as the most recently used.
  void list(Ref ref);

  // The holes that freeing an entry left in each heap. A hole is kNone if the entry is still
  // pinned, or had no block in that heap.
  struct Holes {
    Ref in_heap = kNone;
    Ref in_arena = kNone;
  };

  // Removes a listed entry from the index and the lists, and frees it unless it is pinned.
  Holes drop(Ref ref);

  // As drop(), and counts an eviction, or an expiration if the entry's time had run out.
  Holes evict(Ref ref);

 private:
  struct Layout;
  StoreState(Base base, const Layout& layout);

  Holes release(Ref ref);

  // What the entry counts towards `used_bytes`: its arena block in a store with an arena, and
  // otherwise its heap block.
  [[nodiscard]] std::size_t bytes_of(Ref ref) const;

  Base base_;
  Header* header_;
  Epochs epochs_;
  ModelStatsTable models_;
  PinTable pins_;
  Index index_;
  RecencyList recency_;
  Heap heap_;
  std::optional<Heap> arena_;
};

}  // namespace servecore
