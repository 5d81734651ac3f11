// Decides what to evict so that a new entry fits in one piece.
//
// Evicting in LRU order until a hole appears can empty the cache, because entries of like age lie
// apart. So LRU goes first, up to a bound, and then one hole is grown by evicting its neighbours.
#pragma once

#include <cstddef>

#include "core/ledger.h"

namespace servecore {

// Returns a newly allocated block of `granules`. Returns kNone, having evicted nothing, if the
// heap is too small or pinned entries leave no room for it. Requires: the lock.
Ref make_room(Ledger& ledger, std::size_t granules);

}  // namespace servecore
