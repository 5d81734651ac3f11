// Decides what to evict so that a new entry fits in one piece.
//
// Evicting in LRU order until a hole appears can empty the cache, because entries of like age lie
// apart. So the least recently used entry goes first. If its hole is too small, we evict one
// stretch of neighbours: of those tried, the one whose most recently used entry is the oldest.
#pragma once

#include <cstddef>

#include "core/store/state.h"

namespace servecore {

// Returns a new entry, neither pinned nor listed, with a block of the arena if it asks for one.
// Returns kNone, having evicted nothing, if either heap is too small or pinned entries leave no
// room there. Requires: the lock, and that the caller pins the entry before releasing it.
Ref make_room(Ledger& ledger, std::size_t granules, std::size_t arena_granules);

}  // namespace servecore
