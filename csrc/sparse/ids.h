// The ids of embedding rows: which shard has each, and the merging of repeats in a batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace servecore::sparse {

using Id = std::int64_t;
using Ids = std::span<const Id>;

// SplitMix64's finalizer, a bijection. Rows' initial values depend on it, so it must never change.
constexpr std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

// Keeps ids that come from users, and were chosen to collide, from slowing a hash table.
std::uint64_t random_salt();

struct Routing {
  std::vector<Id> distinct;         // by shard, and within one in order of first appearance
  std::vector<std::size_t> bounds;  // shard s has those from bounds[s] up to bounds[s + 1]
};

// Sets places[i] to where ids[i] is in `distinct`. Requires: shards > 0, and under 2^31 ids.
Routing route(Ids ids, std::size_t shards, std::int64_t* places);

// Each row of `sums` becomes the sum, in order, of the rows that have its place.
// Requires: dim > 0, and the places are in range.
void sum_rows(const float* rows, std::span<const std::int64_t> places, std::size_t dim,
              std::span<float> sums);

}  // namespace servecore::sparse
