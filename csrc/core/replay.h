// Replays a trace through a new private store. No response is written, so only the entries' headers
// take time.
#pragma once

#include <cstdint>
#include <span>

#include "core/store/policy.h"
#include "core/store/trace_ring.h"

namespace servecore {

struct Misses {
  std::uint64_t count = 0;
  double cost_ns = 0;
};

// Each request that misses is inserted. Every entry's size is divided by `shrink`.
Misses replay(std::span<const TraceRecord> trace, std::size_t store_bytes, const PolicyType& policy,
              double shrink);

}  // namespace servecore
