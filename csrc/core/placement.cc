#include "core/placement.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace servecore {
namespace {

// How many of the oldest entries are tried as the start of a stretch.
constexpr int kSeeds = 16;

// Consecutive blocks, none of them pinned.
struct Stretch {
  Ref begin = kNone;
  Ref end = kNone;
  std::uint64_t staleness = 0;  // of its most recently used entry

  [[nodiscard]] std::uint32_t size() const { return end - begin; }
};

class Placement {
 public:
  Placement(Ledger& ledger, std::uint32_t need)
      : ledger_(ledger), heap_(ledger.heap()), need_(need) {}

  [[nodiscard]] bool possible() const {
    // n pinned blocks cut the rest into n + 1 stretches, and one is at least the average.
    const Ledger::Header& header = ledger_.header();
    const std::uint32_t unpinned =
        ledger_.heap_end() - ledger_.heap_begin() - header.pinned_granules;
    if (unpinned < need_) return false;
    return unpinned / (header.pinned_blocks + 1) >= need_ || widest_stretch().size() >= need_;
  }

  // Returns the hole that this leaves, or kNone if every entry is pinned.
  Ref evict_least_recent() {
    for (std::uint32_t skipped = 0; skipped <= ledger_.header().pinned_blocks; ++skipped) {
      const Ref victim = ledger_.least_recent();
      if (victim == kNone) break;
      if (!pinned(victim)) return ledger_.evict(victim);
      ledger_.touch(victim);  // someone is reading it, and evicting it would free nothing
    }
    return kNone;
  }

  // Empties the stalest stretch that a bounded search finds. Requires: possible().
  Ref grow(Ref hole) {
    Stretch best;
    widen(hole, best);
    widen(heap_.largest_hole(), best);
    Ref seed = ledger_.least_recent();
    for (int tried = 0; tried < kSeeds && seed != kNone; ++tried) {
      widen(seed, best);
      seed = ledger_.entry(seed).by_recency.newer;
    }
    if (best.size() == 0) widen(widest_stretch().begin, best);
    return clear(best);
  }

 private:
  [[nodiscard]] bool pinned(Ref block) const {
    return !heap_.is_free(block) && ledger_.entry(block).pins > 0;
  }

  // How long ago the block was used; zero if it cannot be had.
  [[nodiscard]] std::uint64_t staleness(Ref block) const {
    if (block == kNone || pinned(block)) return 0;
    if (heap_.is_free(block)) return UINT64_MAX;
    return std::uint64_t{ledger_.header().tick - ledger_.entry(block).used_at} + 1;
  }

  // Extends a block towards its staler neighbour until it is large enough, and then replaces
  // `best`. Gives up as soon as it could not be staler than `best`.
  void widen(Ref block, Stretch& best) const {
    Stretch stretch{.begin = block, .end = block, .staleness = UINT64_MAX};
    while (staleness(block) > best.staleness) {
      stretch.staleness = std::min(stretch.staleness, staleness(block));
      stretch.begin = std::min(stretch.begin, block);
      stretch.end = std::max(stretch.end, block + heap_.size_of(block));
      if (stretch.size() >= need_) {
        best = stretch;
        return;
      }
      const Ref left = heap_.before(stretch.begin);
      const Ref right = stretch.end == ledger_.heap_end() ? kNone : stretch.end;
      block = staleness(left) > staleness(right) ? left : right;
    }
  }

  // Evicts all that is in the stretch, and returns the hole that covers it.
  Ref clear(Stretch stretch) {
    Ref hole = heap_.is_free(stretch.begin) ? stretch.begin : ledger_.evict(stretch.begin);
    while (hole + heap_.size_of(hole) < stretch.end) hole = ledger_.evict(heap_.after(hole));
    return hole;
  }

  [[nodiscard]] Stretch widest_stretch() const {
    std::vector<Ref> walls{ledger_.heap_end()};
    for (const PinTable::Record& record : ledger_.pins().records()) {
      if (record.entry != kNone) walls.push_back(record.entry);
    }
    std::ranges::sort(walls);
    Stretch widest;
    Ref begin = ledger_.heap_begin();
    for (const Ref wall : walls) {
      if (wall > begin && wall - begin > widest.size()) widest = {.begin = begin, .end = wall};
      if (wall != ledger_.heap_end()) begin = wall + heap_.size_of(wall);
    }
    return widest;
  }

  Ledger& ledger_;
  Allocator<InlineTags>& heap_;
  std::uint32_t need_;
};

}  // namespace

Ref make_room(Ledger& ledger, std::size_t granules) {
  if (granules > ledger.heap_end() - ledger.heap_begin()) return kNone;
  const auto need = static_cast<std::uint32_t>(granules);
  if (const Ref block = ledger.heap().allocate(need); block != kNone) return block;

  Placement placement(ledger, need);
  if (!placement.possible()) return kNone;
  Ref hole = placement.evict_least_recent();
  if (hole == kNone || ledger.heap().size_of(hole) < need) hole = placement.grow(hole);
  return ledger.heap().take(hole, need);
}

}  // namespace servecore
