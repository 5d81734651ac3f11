// Everything that a lookup writes. A Reader has one thread at a time, so hits need no lock and
// write no cache line that another thread's hits write.
//
//  - Its hazard pointers name the entry being read. A writer does not free an entry that is in one.
//  - Its ring holds the entries that it has used. Whoever holds the lock passes them on to the
//    eviction policy, and does so before choosing a victim, which keeps one thread's order exact.
//    If the ring is full and the lock is taken, a use goes unrecorded.
//  - Its tallies count the hits and misses of the first few models that it sees.
//
// Invariant: every use in a ring is kNone or an allocated entry. A use is recorded while the entry
// is in a hazard pointer, and release() erases it before the entry is freed.
//
// Each field is valid after every write, so a kill needs no repair beyond clearing the hazards.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "core/store/index.h"
#include "core/store/model_stats_table.h"

namespace servecore {

class alignas(kGranule) Reader {
 public:
  static constexpr std::uint32_t kRingSize = 64;

  struct Tally {
    std::uint64_t hits;
    std::uint64_t misses;
    std::uint64_t saved_ns;

    // Not a read-modify-write instruction, since only the reader's thread adds.
    static void add(std::uint64_t& counter, std::uint64_t amount) {
      store(counter, counter + amount, std::memory_order_release);
    }
  };

  // These are for the reader's thread.
  Hazards& hazards() { return hazards_; }
  void clear_hazards() {
    for (Ref& hazard : hazards_) store(hazard, kNone, std::memory_order_release);
  }

  // Returns how many uses are now waiting in the ring.
  std::uint32_t record_use(Ref ref) {
    const std::uint32_t waiting = head_ - load(tail_, std::memory_order_acquire);
    if (waiting == kRingSize) return waiting;
    uses_[head_ % kRingSize] = ref;
    store(head_, head_ + 1, std::memory_order_release);
    return waiting + 1;
  }

  // Null if the tallies all belong to other models.
  Tally* tally_of(std::uint16_t model_slot) {
    for (std::size_t i = 0; i < kTallies; ++i) {
      if (models_[i] == 0) store(models_[i], model_slot + 1);
      if (models_[i] == model_slot + 1) return &tallies_[i];
    }
    return nullptr;
  }

  // These are for any thread.
  [[nodiscard]] bool is_reading() const { return (load(hazards_[0]) | load(hazards_[1])) != kNone; }

  template <class Matches>
  void add_tallies(Counters& total, Matches matches_model_slot) const {
    for (std::size_t i = 0; i < kTallies; ++i) {
      const std::uint16_t model = load(models_[i]);
      if (model == 0 || !matches_model_slot(model - 1)) continue;
      total.hits += load(tallies_[i].hits);
      total.misses += load(tallies_[i].misses);
      total.saved_ns += load(tallies_[i].saved_ns);
    }
  }

  // These require the store's lock. If a drain is cut short, some uses are applied twice.
  template <class Apply>
  void drain(Apply apply) {
    const std::uint32_t head = load(head_, std::memory_order_acquire);
    while (tail_ != head) {
      const std::uint32_t first = tail_ % kRingSize;
      const std::uint32_t count = std::min(head - tail_, kRingSize - first);
      apply(std::span<const Ref>(uses_).subspan(first, count));
      store(tail_, tail_ + count, std::memory_order_release);
    }
  }

  // Returns whether the reader is done with the entry. Requires: the entry is not in the index.
  bool release(Ref ref) {
    if (load(hazards_[0]) == ref || load(hazards_[1]) == ref) return false;
    const std::uint32_t head = load(head_, std::memory_order_acquire);
    for (std::uint32_t use = tail_; use != head; ++use) {
      if (uses_[use % kRingSize] == ref) uses_[use % kRingSize] = kNone;
    }
    return true;
  }

 private:
  static constexpr std::size_t kTallies = 4;

  Hazards hazards_;
  std::uint32_t head_;                          // uses recorded; it wraps, as does tail_
  std::uint32_t tail_;                          // uses drained
  std::array<std::uint16_t, kTallies> models_;  // each tally's model slot plus one, or zero
  std::array<Tally, kTallies> tallies_;
  alignas(kGranule) std::array<Ref, kRingSize> uses_;
};

// Needs no lock. ReaderPool decides which thread has which Reader.
class ReaderTable {
 public:
  ReaderTable(std::atomic<std::uint32_t>& ever_used, std::span<Reader> readers)
      : ever_used_(&ever_used), readers_(readers) {}

  [[nodiscard]] std::uint32_t capacity() const { return readers_.size(); }

  // Every reader that has ever been activated, and those below it.
  [[nodiscard]] std::span<Reader> active() const { return readers_.first(*ever_used_); }

  // Makes writers consult a reader. Requires: no other thread has it.
  Reader& activate(std::uint32_t number) const {
    std::uint32_t seen = *ever_used_;
    while (seen <= number && !ever_used_->compare_exchange_weak(seen, number + 1)) {
    }
    readers_[number].clear_hazards();  // those of a dead process
    return readers_[number];
  }

 private:
  std::atomic<std::uint32_t>* ever_used_;
  std::span<Reader> readers_;
};

}  // namespace servecore
