// Decides what to evict so that a new entry fits in one contiguous block.
//
// Expired entries go first. After them, evicting the policy's victims until a large enough hole
// appears could empty the cache, because entries of similar worth are scattered through memory. So
// only one victim is evicted. If its hole is too small, one range of adjacent entries is evicted
// too: of a few candidate ranges, the one that is worth least.
//
// Each call does a bounded amount of work, so a large range is cleared in several steps.
//
// The search does not consult hazard pointers. An entry that is being read has just been used, so
// it is seldom chosen. If it is, it is retired and not freed, and the next search avoids it.
//
// Every member function requires the store's lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/store/state.h"

namespace servecore {

// How many entries a long operation handles before it lets other writers have the lock.
inline constexpr std::size_t kStepsPerLock = 512;

class Placement {
 public:
  // Makes room for `need` granules, in the arena or in the heap of entries.
  Placement(StoreState& state, bool in_arena, std::size_t need)
      : state_(state),
        heap_(in_arena ? state.arena() : state.heap()),
        in_arena_(in_arena),
        need_(need) {}

  [[nodiscard]] bool in_arena() const { return in_arena_; }
  [[nodiscard]] bool exceeds_heap() const { return need_ > heap_.granules(); }
  [[nodiscard]] bool fits(Ref hole) const { return hole != kNone && size_of(hole) >= need_; }
  [[nodiscard]] std::uint32_t size_of(Ref block) const { return heap_.size_of(block); }

  // Whether pinned and retired entries leave a wide enough gap. Evicts nothing.
  [[nodiscard]] bool possible() const;

  // Returns a hole that fits, or else the one to grow. Returns kNone if the entry that was to
  // become that hole is being read. Requires: possible().
  Ref first_hole();

  // Evicts the hole's neighbours until it fits, kStepsPerLock have gone, or both sides are blocked.
  // Returns the hole.
  Ref grow(Ref hole);

  // Whether neither neighbour of the hole can be evicted now.
  [[nodiscard]] bool is_blocked(Ref hole) const {
    return cheaper_neighbour({.begin = hole, .end = hole + size_of(hole)}).block == kNone;
  }

 private:
  struct Range {
    Ref begin = kNone;
    Ref end = kNone;

    [[nodiscard]] std::uint32_t size() const { return end - begin; }
  };

  struct Choice {
    Ref block;
    double worth;
  };

  [[nodiscard]] Ref entry_at(Ref block) const { return in_arena_ ? state_.owner_of(block) : block; }
  [[nodiscard]] Ref block_of(Ref entry) const {
    return in_arena_ ? state_.entry(entry).arena_block : entry;
  }

  Ref evict(Ref entry);
  Ref choose_seed(Ref hole);
  [[nodiscard]] double worth(Ref block) const;
  [[nodiscard]] Choice cheaper_neighbour(Range range) const;
  [[nodiscard]] double worth_of_range_from(Ref block, double limit) const;
  [[nodiscard]] const std::vector<Range>& wide_gaps() const;

  StoreState& state_;
  Heap& heap_;
  bool in_arena_;
  std::size_t need_;
  mutable std::optional<std::vector<Range>> wide_gaps_;  // reset by possible()
};

}  // namespace servecore
