// The store's bookkeeping: which entries exist, where they are, and who is using them. It divides
// the region as follows:
//
//   | header | journal | epochs | name counts | models | model names | pins | readers | policy |
//   | index | arena's tags | heap of entries |
//
// Invariants, between transactions:
//  - Every allocated block is an Entry that is listed, pinned or retired.
//  - A listed entry is in the index, the policy, its model's list and, if it has a TTL, an expiry
//    list. It is counted in its model's `entries` and `used_bytes`, and in the name counts. No two
//    listed entries have the same digest.
//  - An entry's `pins` is the number of records for it in the pin table.
//  - An entry's bytes are not reused while it is pinned, or while a reader that found it in the
//    index has it in a hazard pointer.
//
// Every member function requires the store's lock and commits its changes, unless it says
// otherwise.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/memory/heap.h"
#include "core/memory/region.h"
#include "core/store/entry_list.h"
#include "core/store/epochs.h"
#include "core/store/expiry.h"
#include "core/store/index.h"
#include "core/store/model_names.h"
#include "core/store/model_stats_table.h"
#include "core/store/name_counts.h"
#include "core/store/pin_table.h"
#include "core/store/policy.h"
#include "core/store/readers.h"
#include "core/store/use_set.h"

namespace servecore {

class StoreState {
 public:
  static constexpr std::size_t kMinBytes = std::size_t{16} << 10U;
  static constexpr std::size_t kMaxBytes = std::size_t{256} << 30U;  // the range of a Ref

  // The version of everything in the region, including the codec's format. Raise it with any change
  // to those.
  static constexpr int kLayoutVersion = 3;

  struct Header {  // NOLINT(*.Padding): the lock has a cache line to itself
    // Hits read this cache line, and it seldom changes.
    std::uint64_t store_id;           // random, and never changes
    std::atomic<Epoch> latest_epoch;  // of the last invalidation that finished
    std::atomic<Epoch> issued_epoch;  // of the last one that began
    std::atomic<Epoch> cleared_at;    // when every name was last invalidated at once
    std::atomic<std::uint32_t> readers_used;
    std::atomic<std::uint64_t> log_position;  // see Store::log_position()

    alignas(kGranule) std::atomic<std::uint32_t> lock;  // see StoreLock

    alignas(kGranule) ListEnds retired;
    Ref trace;                  // the pinned entry that holds a TraceRing, or kNone
    std::uint32_t held_blocks;  // entries that are pinned or retired
    std::uint32_t held_granules;
    PinTable::State pins;
    ExpiryLists::State expiry;
    FreeLists free_lists;
  };

  // With `format`, initialises a region that is all zeros. Without it, attaches to a region that
  // was initialised with the same size and policy. An arena's tags take one byte of the region for
  // every eight of the arena.
  StoreState(const Region& region, std::size_t arena_bytes, const PolicyType& policy, bool format);

  // These need no lock, though what they return may.
  [[nodiscard]] bool has_arena() const { return arena_.has_value(); }
  [[nodiscard]] Base base() const { return base_; }
  [[nodiscard]] Header& header() const { return *header_; }
  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }
  [[nodiscard]] Counters& counters(std::uint16_t slot) const { return models_[slot].counters; }
  [[nodiscard]] const Index& index() const { return index_; }
  [[nodiscard]] const PinTable& pins() const { return pins_; }
  [[nodiscard]] const ReaderTable& readers() const { return readers_; }
  [[nodiscard]] const NameCounts& name_counts() const { return name_counts_; }
  [[nodiscard]] const ModelNames& model_names() const { return model_names_; }
  [[nodiscard]] Policy& policy() const { return *policy_; }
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

  // What the entry counts towards `used_bytes`: its arena block in a store with an arena, and
  // otherwise its heap block.
  [[nodiscard]] std::int64_t bytes_of(Ref ref) const {
    if (!arena_) return static_cast<std::int64_t>(heap_.size_of(ref) * kGranule);
    const Ref block = entry(ref).arena_block;
    return block == kNone ? 0 : static_cast<std::int64_t>(arena_->size_of(block) * kArenaGranule);
  }

  // Needs no lock.
  [[nodiscard]] Epoch epoch_of(const Scope& scope) const;

  // Gives `name` a new epoch. With nullopt, gives every name one.
  void advance_epoch(std::optional<NameId> name);

  // Restores the invariants after a process died while it held the lock, even inside this function.
  void recover();

  // Requires: nothing else in this process is using the store yet.
  void track_uses() { use_set_ = std::make_unique<UseSet>(); }
  [[nodiscard]] UseSet* use_set() const { return use_set_.get(); }  // needs no lock

  // Passes uses on to the policy, and to the trace and the use set if there are any.
  void use(std::span<const Ref> refs);
  void drain(Reader& reader);
  void drain_all();

  void trace_to(Ref ring);

  // Makes the front of a hole an unlisted entry. Does not commit: pin() must follow.
  Ref allocate(Ref hole, std::uint32_t granules);

  // Gives the front of a hole in the arena to an entry that is being filled, or takes it back and
  // returns the hole. An arena's store is private, and so has no journal.
  void allocate_in_arena(Ref ref, Ref hole, std::uint32_t granules);
  Ref release_in_arena(Ref ref);

  // The holes that freeing an entry left in each heap. A hole is kNone if the entry is still pinned
  // or being read, or had no block in that heap.
  struct Holes {
    Ref in_heap = kNone;
    Ref in_arena = kNone;
  };

  // Returns the pin's slot. Requires: !pins().full(), and the entry is not retired.
  std::uint32_t pin(Ref ref, PinTable::Holder holder);

  // Also frees the entry, if it is unlisted and this was its last pin.
  Holes unpin(std::uint32_t slot);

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

  [[nodiscard]] bool has_retired() const { return retired_.oldest() != kNone; }

  // Frees the retired entries that readers are done with. Returns whether there were any.
  bool free_retired();

  // Makes a filled entry visible, and counts an insert.
  void list(Ref ref, bool cost_is_stated);

  // Unlists an entry, and frees it unless it is pinned or being read.
  Holes drop(Ref ref) { return unlist(ref, false); }

  // As drop(), and counts an eviction, or an expiration if the entry's time had run out.
  Holes evict(Ref ref);

  // An expired entry, or kNone. See ExpiryLists for which it may overlook.
  Ref find_expired() { return expiry_.find_expired(); }

  // Drops the oldest entry of a model's list if it is stale, and otherwise makes it the newest.
  // So no cursor has to stay valid while a sweep releases the lock, and sweeps may overlap.
  // Requires: the list is not empty.
  void sweep_one(std::uint16_t model_slot);

 private:
  struct Layout;
  StoreState(const Region& region, const Layout& layout, const PolicyType& policy);

  [[nodiscard]] ModelList entries_of(std::uint16_t slot) const {
    return {base_, models_[slot].entries};
  }

  Holes unlist(Ref ref, bool evicted);
  void trace(std::span<const Ref> refs, bool cost_is_stated);

  // These do not commit.
  void count_held(Ref ref, std::int64_t sign);
  bool readers_release(Ref ref);
  Holes free_or_retire(Ref ref);
  Holes free(Ref ref);

  Journal* journal_;
  Base base_;
  Header* header_;
  Epochs epochs_;
  NameCounts name_counts_;
  ModelStatsTable models_;
  ModelNames model_names_;
  PinTable pins_;
  ReaderTable readers_;
  Index index_;
  ExpiryLists expiry_;
  ModelList retired_;
  std::unique_ptr<Policy> policy_;
  Heap heap_;
  std::optional<Heap> arena_;
  std::unique_ptr<UseSet> use_set_;
};

}  // namespace servecore
