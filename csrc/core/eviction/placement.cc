#include "core/eviction/placement.h"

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
  Placement(Ledger& ledger, bool in_arena, std::size_t need)
      : ledger_(ledger),
        heap_(in_arena ? ledger.arena() : ledger.heap()),
        in_arena_(in_arena),
        need_(need) {}

  [[nodiscard]] bool possible() const {
    if (need_ > heap_.granules()) return false;
    const Ledger::Header& header = ledger_.header();
    if (header.pinned_blocks == 0) return true;
    if (!in_arena_) {
      // n pinned blocks cut the rest into n + 1 stretches, and one is at least the average.
      const std::uint32_t unpinned = heap_.granules() - header.pinned_granules;
      if (unpinned / (header.pinned_blocks + 1) >= need_) return true;
    }
    const Ref hole = heap_.largest_hole();
    return (hole != kNone && heap_.size_of(hole) >= need_) || widest_stretch().size() >= need_;
  }

  // Requires: possible().
  Ref allocate() {
    const auto need = static_cast<std::uint32_t>(need_);
    if (const Ref block = heap_.allocate(need); block != kNone) return block;
    Ref hole = evict_least_recent();
    if (hole == kNone || heap_.size_of(hole) < need) hole = grow(hole);
    return heap_.take(hole, need);
  }

 private:
  [[nodiscard]] Ref entry_at(Ref block) const {
    return in_arena_ ? ledger_.owner_of(block) : block;
  }

  [[nodiscard]] Ref block_of(Ref entry) const {
    return in_arena_ ? ledger_.entry(entry).arena_block : entry;
  }

  // Returns the hole that this leaves in our heap, if any.
  Ref evict(Ref entry) {
    const Ledger::Holes holes = ledger_.evict(entry);
    return in_arena_ ? holes.in_arena : holes.in_heap;
  }

  Ref evict_least_recent() {
    for (std::uint32_t skipped = 0; skipped <= ledger_.header().pinned_blocks; ++skipped) {
      const Ref victim = ledger_.least_recent();
      if (victim == kNone) break;
      if (ledger_.entry(victim).pins == 0) return evict(victim);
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
      widen(block_of(seed), best);
      seed = ledger_.entry(seed).by_recency.newer;
    }
    if (best.size() == 0) widen(widest_stretch().begin, best);
    return clear(best);
  }

  [[nodiscard]] bool pinned(Ref block) const {
    return !heap_.is_free(block) && ledger_.entry(entry_at(block)).pins > 0;
  }

  // How long ago the block was used; zero if it cannot be had.
  [[nodiscard]] std::uint64_t staleness(Ref block) const {
    if (block == kNone || pinned(block)) return 0;
    if (heap_.is_free(block)) return UINT64_MAX;
    return std::uint64_t{ledger_.header().tick - ledger_.entry(entry_at(block)).used_at} + 1;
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
      const Ref right = stretch.end == heap_.end() ? kNone : stretch.end;
      block = staleness(left) > staleness(right) ? left : right;
    }
  }

  // Evicts all that is in the stretch, and returns the hole that covers it.
  Ref clear(Stretch stretch) {
    Ref hole = heap_.is_free(stretch.begin) ? stretch.begin : evict(entry_at(stretch.begin));
    while (hole + heap_.size_of(hole) < stretch.end) hole = evict(entry_at(heap_.after(hole)));
    return hole;
  }

  [[nodiscard]] Stretch widest_stretch() const {
    std::vector<Ref> walls{heap_.end()};
    for (const PinTable::Record& record : ledger_.pins().records()) {
      if (record.entry != kNone && block_of(record.entry) != kNone)
        walls.push_back(block_of(record.entry));
    }
    std::ranges::sort(walls);
    Stretch widest;
    Ref begin = heap_.begin();
    for (const Ref wall : walls) {
      if (wall > begin && wall - begin > widest.size()) widest = {.begin = begin, .end = wall};
      if (wall != heap_.end()) begin = wall + heap_.size_of(wall);
    }
    return widest;
  }

  Ledger& ledger_;
  Heap& heap_;
  bool in_arena_;
  std::size_t need_;
};

}  // namespace

Ref make_room(Ledger& ledger, std::size_t granules, std::size_t arena_granules) {
  Placement in_heap(ledger, false, granules);
  if (!in_heap.possible()) return kNone;
  Ref arena_block = kNone;
  if (arena_granules > 0) {
    Placement in_arena(ledger, true, arena_granules);
    if (!in_arena.possible()) return kNone;
    arena_block = in_arena.allocate();
  }
  const Ref ref = in_heap.allocate();
  Entry& entry = ledger.entry(ref);
  entry.pins = 0;
  entry.listed = false;
  entry.arena_block = arena_block;
  if (arena_block != kNone) ledger.owner_of(arena_block) = ref;
  return ref;
}

}  // namespace servecore
