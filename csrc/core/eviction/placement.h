// Decides what to evict so that a new entry fits in one contiguous block.
//
// Evicting in LRU order until a large enough hole appears can empty the cache, because entries of
// similar age are scattered through memory. So only the least recently used entry is evicted in LRU
// order. If its hole is too small, one range of adjacent entries is evicted too. Of the candidate
// ranges, we choose the one whose most recently used entry is the oldest.
#pragma once

#include <cstddef>

#include "core/store/state.h"

namespace servecore {

// Allocates an entry that is neither pinned nor listed, with a block of the arena if
// `arena_granules` is not zero. Returns kNone, having evicted nothing, if either heap is too small
// or pinned entries leave no room in it. Requires: the store's lock. The caller must pin the entry
// before it releases the lock.
Ref make_room(StoreState& state, std::size_t granules, std::size_t arena_granules);

}  // namespace servecore
