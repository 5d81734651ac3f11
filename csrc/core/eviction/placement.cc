#include "core/eviction/placement.h"

#include <algorithm>
#include <cstdint>
#include <vector>

namespace servecore {
namespace {

// How many of the least recently used entries are tried as the start of a range.
constexpr int kCandidates = 16;

// Consecutive blocks, none of them pinned.
struct BlockRange {
  Ref begin = kNone;
  Ref end = kNone;
  std::uint64_t age = 0;  // of its most recently used entry

  [[nodiscard]] std::uint32_t size() const { return end - begin; }
};

class Placement {
 public:
  Placement(StoreState& state, bool in_arena, std::size_t need)
      : state_(state),
        heap_(in_arena ? state.arena() : state.heap()),
        in_arena_(in_arena),
        need_(need) {}

  [[nodiscard]] bool possible() const {
    if (need_ > heap_.granules()) return false;
    const StoreState::Header& header = state_.header();
    if (header.pinned_blocks == 0) return true;
    if (!in_arena_) {
      // n pinned blocks cut the rest into at most n + 1 ranges, and one is at least the average.
      const std::uint32_t unpinned = heap_.granules() - header.pinned_granules;
      if (unpinned / (header.pinned_blocks + 1) >= need_) return true;
    }
    const Ref hole = heap_.largest_hole();
    return (hole != kNone && heap_.size_of(hole) >= need_) ||
           widest_unpinned_range().size() >= need_;
  }

  // Requires: possible().
  Ref allocate() {
    const auto need = static_cast<std::uint32_t>(need_);
    if (const Ref block = heap_.allocate(need); block != kNone) return block;
    Ref hole = evict_least_recent();
    if (hole == kNone || heap_.size_of(hole) < need) hole = evict_range(hole);
    return heap_.take(hole, need);
  }

 private:
  [[nodiscard]] Ref entry_at(Ref block) const { return in_arena_ ? state_.owner_of(block) : block; }

  [[nodiscard]] Ref block_of(Ref entry) const {
    return in_arena_ ? state_.entry(entry).arena_block : entry;
  }

  // Returns the hole that the eviction leaves in heap_, or kNone.
  Ref evict(Ref entry) {
    const StoreState::Holes holes = state_.evict(entry);
    return in_arena_ ? holes.in_arena : holes.in_heap;
  }

  Ref evict_least_recent() {
    for (std::uint32_t skipped = 0; skipped <= state_.header().pinned_blocks; ++skipped) {
      const Ref victim = state_.least_recent();
      if (victim == kNone) break;
      if (state_.entry(victim).pins == 0) return evict(victim);
      state_.touch(victim);  // it is pinned, so evicting it would free nothing
    }
    return kNone;
  }

  // Finds the oldest large enough range in a bounded search, and evicts its entries. Returns the
  // resulting hole. Requires: possible().
  Ref evict_range(Ref hole) {
    BlockRange best;
    try_range_from(hole, best);
    try_range_from(heap_.largest_hole(), best);
    Ref candidate = state_.least_recent();
    for (int tried = 0; tried < kCandidates && candidate != kNone; ++tried) {
      try_range_from(block_of(candidate), best);
      candidate = state_.entry(candidate).by_recency.newer;
    }
    if (best.size() == 0) try_range_from(widest_unpinned_range().begin, best);
    return evict_all(best);
  }

  [[nodiscard]] bool pinned(Ref block) const {
    return !heap_.is_free(block) && state_.entry(entry_at(block)).pins > 0;
  }

  // Ticks since the block was last used, plus one. A free block has the greatest age. Zero means
  // that the block is pinned or does not exist.
  [[nodiscard]] std::uint64_t age(Ref block) const {
    if (block == kNone || pinned(block)) return 0;
    if (heap_.is_free(block)) return UINT64_MAX;
    return std::uint64_t{state_.header().tick - state_.entry(entry_at(block)).used_at} + 1;
  }

  // Grows a range from `block`, always towards its older neighbour. If the range becomes large
  // enough, it replaces `best`. Gives up as soon as the range would be no older than `best`.
  void try_range_from(Ref block, BlockRange& best) const {
    BlockRange range{.begin = block, .end = block, .age = UINT64_MAX};
    while (age(block) > best.age) {
      range.age = std::min(range.age, age(block));
      range.begin = std::min(range.begin, block);
      range.end = std::max(range.end, block + heap_.size_of(block));
      if (range.size() >= need_) {
        best = range;
        return;
      }
      const Ref left = heap_.before(range.begin);
      const Ref right = range.end == heap_.end() ? kNone : range.end;
      block = age(left) > age(right) ? left : right;
    }
  }

  // Evicts every entry in the range, and returns the hole that now covers it.
  Ref evict_all(BlockRange range) {
    Ref hole = heap_.is_free(range.begin) ? range.begin : evict(entry_at(range.begin));
    while (hole + heap_.size_of(hole) < range.end) hole = evict(entry_at(heap_.after(hole)));
    return hole;
  }

  [[nodiscard]] BlockRange widest_unpinned_range() const {
    std::vector<Ref> pinned_blocks{heap_.end()};
    for (const PinTable::Record& record : state_.pins().records()) {
      if (record.entry != kNone && block_of(record.entry) != kNone)
        pinned_blocks.push_back(block_of(record.entry));
    }
    std::ranges::sort(pinned_blocks);
    BlockRange widest;
    Ref begin = heap_.begin();
    for (const Ref pinned_block : pinned_blocks) {
      if (pinned_block > begin && pinned_block - begin > widest.size())
        widest = {.begin = begin, .end = pinned_block};
      if (pinned_block != heap_.end()) begin = pinned_block + heap_.size_of(pinned_block);
    }
    return widest;
  }

  StoreState& state_;
  Heap& heap_;
  bool in_arena_;
  std::size_t need_;
};

}  // namespace

Ref make_room(StoreState& state, std::size_t granules, std::size_t arena_granules) {
  Placement in_heap(state, false, granules);
  if (!in_heap.possible()) return kNone;
  Ref arena_block = kNone;
  if (arena_granules > 0) {
    Placement in_arena(state, true, arena_granules);
    if (!in_arena.possible()) return kNone;
    arena_block = in_arena.allocate();
  }
  const Ref ref = in_heap.allocate();
  Entry& entry = state.entry(ref);
  entry.pins = 0;
  entry.listed = false;
  entry.arena_block = arena_block;
  if (arena_block != kNone) state.owner_of(arena_block) = ref;
  return ref;
}

}  // namespace servecore
