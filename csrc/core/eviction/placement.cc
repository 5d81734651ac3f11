#include "core/eviction/placement.h"

#include <algorithm>
#include <array>
#include <limits>

namespace servecore {
namespace {

// How many of the policy's candidates are tried as the seed of a range.
constexpr std::size_t kCandidates = 16;

// A range of more blocks than this is judged by its first ones.
constexpr std::size_t kMaxBlocksJudged = 256;

constexpr double kUnevictable = std::numeric_limits<double>::infinity();

}  // namespace

bool Placement::possible() const {
  if (exceeds_heap()) return false;
  wide_gaps_.reset();
  const StoreState::Header& header = state_.header();
  if (header.held_blocks == 0) return true;
  if (!in_arena_) {
    // n held blocks cut the rest into at most n + 1 gaps, and one is at least the average.
    const std::uint32_t rest = heap_.granules() - header.held_granules;
    if (rest / (header.held_blocks + 1) >= need_) return true;
  }
  return fits(heap_.largest_hole()) || !wide_gaps().empty();
}

Ref Placement::first_hole() {
  Ref hole = heap_.find_hole(static_cast<std::uint32_t>(need_));
  std::size_t expired = 0;
  for (; !fits(hole) && expired < kStepsPerLock; ++expired) {
    const Ref entry = state_.find_expired();
    if (entry == kNone) break;
    hole = evict(entry);
  }
  if (hole == kNone && expired == 0) {
    if (const Ref victim = state_.policy().victim(true); victim != kNone) hole = evict(victim);
  }
  if (fits(hole)) return hole;
  const Ref seed = choose_seed(hole);
  return seed == kNone || heap_.is_free(seed) ? seed : evict(entry_at(seed));
}

Ref Placement::grow(Ref hole) {
  for (std::size_t step = 0; step < kStepsPerLock && !fits(hole); ++step) {
    const Ref neighbour = cheaper_neighbour({.begin = hole, .end = hole + size_of(hole)}).block;
    if (neighbour == kNone) break;
    if (const Ref merged = evict(entry_at(neighbour)); merged != kNone) hole = merged;
  }
  return hole;
}

// Returns the hole that the eviction leaves in heap_, or kNone.
Ref Placement::evict(Ref entry) {
  const StoreState::Holes holes = state_.evict(entry);
  return in_arena_ ? holes.in_arena : holes.in_heap;
}

// Returns the block from which grow() clears the range that is worth least, or kNone.
Ref Placement::choose_seed(Ref hole) {
  wide_gaps_.reset();
  Choice best{.block = kNone, .worth = kUnevictable};
  const auto consider = [&](Ref block) {
    const double found = worth_of_range_from(block, best.worth);
    if (found < best.worth) best = {.block = block, .worth = found};
  };
  consider(hole);
  consider(heap_.largest_hole());
  std::array<Ref, kCandidates> entries{};
  for (const Ref entry : std::span(entries).first(state_.policy().candidates(entries))) {
    consider(block_of(entry));
  }
  if (best.block != kNone || wide_gaps().empty()) return best.block;
  return std::ranges::max(wide_gaps(), {}, &Range::size).begin;
}

double Placement::worth(Ref block) const {
  if (block == kNone) return kUnevictable;
  if (heap_.is_free(block)) return 0;
  const Ref entry = entry_at(block);
  return state_.entry(entry).is_held() ? kUnevictable : state_.policy().worth(entry);
}

// The block is kNone if neither neighbour can be evicted.
Placement::Choice Placement::cheaper_neighbour(Range range) const {
  const Ref before = heap_.before(range.begin);
  const Ref after = range.end == heap_.end() ? kNone : range.end;
  const Choice left{.block = before, .worth = worth(before)};
  const Choice right{.block = after, .worth = worth(after)};
  if (left.worth < right.worth) return left;
  return {.block = right.worth == kUnevictable ? kNone : right.block, .worth = right.worth};
}

// What grow() would evict from this seed is worth. Returns kUnevictable if it would be blocked, or
// as soon as the worth reaches `limit`.
double Placement::worth_of_range_from(Ref block, double limit) const {
  const bool adds_up = state_.policy().worth_adds_up();
  Range range{.begin = block, .end = block};
  Choice next{.block = block, .worth = worth(block)};
  double total = 0;
  for (std::size_t judged = 0; judged < kMaxBlocksJudged; ++judged) {
    if (next.worth == kUnevictable) return kUnevictable;
    total = adds_up ? total + (next.worth * size_of(next.block)) : std::max(total, next.worth);
    if (total >= limit) return kUnevictable;
    range = {.begin = std::min(range.begin, next.block),
             .end = std::max(range.end, next.block + size_of(next.block))};
    if (range.size() >= need_) return total;
    next = cheaper_neighbour(range);
  }
  const auto holds_seed = [&](Range gap) { return gap.begin <= block && block < gap.end; };
  if (std::ranges::none_of(wide_gaps(), holds_seed)) return kUnevictable;
  return adds_up ? total * static_cast<double>(need_) / range.size() : total;
}

// The stretches of at least need_ that have no pinned or retired entry.
const std::vector<Placement::Range>& Placement::wide_gaps() const {
  if (wide_gaps_) return *wide_gaps_;
  std::vector<Ref> held{heap_.end()};
  const auto add = [&](Ref entry) {
    if (entry != kNone && block_of(entry) != kNone) held.push_back(block_of(entry));
  };
  for (const PinTable::Record& record : state_.pins().records()) add(record.entry);
  for (Ref entry = state_.header().retired.oldest; entry != kNone;
       entry = state_.entry(entry).by_model.newer) {
    add(entry);
  }
  std::ranges::sort(held);
  std::vector<Range>& gaps = wide_gaps_.emplace();
  Ref begin = heap_.begin();
  for (const Ref block : held) {
    if (block > begin && block - begin >= need_) gaps.push_back({.begin = begin, .end = block});
    if (block != heap_.end()) begin = block + size_of(block);
  }
  return gaps;
}

}  // namespace servecore
