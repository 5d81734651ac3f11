#include "core/placement.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace servecore {
namespace {

// LRU may evict this many times the new entry's size before a hole is grown instead.
constexpr std::uint64_t kLruBudget = 2;

// Consecutive blocks, none of them pinned.
struct Stretch {
  Ref begin;
  Ref end;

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

  // Returns a hole that is large enough, or kNone once the budget is spent.
  Ref evict_least_recent() {
    std::uint64_t evicted = 0;
    std::uint32_t skips_left = ledger_.header().pinned_blocks;
    while (evicted < kLruBudget * need_) {
      const Ref victim = ledger_.least_recent();
      if (victim == kNone) break;
      if (pinned(victim)) {
        if (skips_left-- == 0) break;
        ledger_.touch(victim);  // someone is reading it, and evicting it would free nothing
        continue;
      }
      evicted += heap_.size_of(victim);
      const Ref hole = ledger_.evict(victim);
      if (heap_.size_of(hole) >= need_) return hole;
    }
    return kNone;
  }

  // Requires: possible().
  Ref grow_hole() {
    const Ref seed = heap_.largest_hole();
    Stretch stretch = seed == kNone ? Stretch{} : widen(seed);
    if (stretch.size() < need_) stretch = widen(widest_stretch().begin);
    return clear(stretch);
  }

 private:
  [[nodiscard]] bool pinned(Ref block) const {
    return !heap_.is_free(block) && ledger_.entry(block).pins > 0;
  }

  // How little it would hurt to lose the block; zero if it cannot be had.
  [[nodiscard]] std::uint64_t staleness(Ref block) const {
    if (block == kNone || pinned(block)) return 0;
    if (heap_.is_free(block)) return UINT64_MAX;
    return std::uint64_t{ledger_.header().tick - ledger_.entry(block).used_at} + 1;
  }

  // Extends a block towards its staler neighbour until it is large enough or pins wall it in.
  [[nodiscard]] Stretch widen(Ref block) const {
    Stretch stretch{.begin = block, .end = block + heap_.size_of(block)};
    while (stretch.size() < need_) {
      const Ref left = heap_.before(stretch.begin);
      const Ref right = stretch.end == ledger_.heap_end() ? kNone : stretch.end;
      if (staleness(left) > staleness(right)) {
        stretch.begin = left;
      } else if (staleness(right) > 0) {
        stretch.end += heap_.size_of(right);
      } else {
        break;
      }
    }
    return stretch;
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
    Stretch widest{};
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
  if (hole == kNone) hole = placement.grow_hole();
  return ledger.heap().take(hole, need);
}

}  // namespace servecore
