// Decides what to evict so that a new entry fits in one piece.
//
// Evicting in LRU order until a hole appears can empty the cache, because entries of like age lie
// apart. So the least recently used entry goes first. If its hole is too small, we evict one
// stretch of neighbours: of those tried, the one whose most recently used entry is the oldest.
#pragma once

#include <cstddef>

#include "core/ledger.h"

namespace servecore {

// Returns a newly allocated block of `granules`. Returns kNone, having evicted nothing, if the
// heap is too small or pinned entries leave no room for it. Requires: the lock.
Ref make_room(Ledger& ledger, std::size_t granules);

}  // namespace servecore
