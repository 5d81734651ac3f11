#include "sparse/ids.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <utility>

#include "core/base/reduce.h"
#include "core/base/vectorized.h"

namespace servecore::sparse {
namespace {

std::uint32_t shard_of(Id id, std::size_t shards) {
  return reduce(static_cast<std::uint32_t>(mix(static_cast<std::uint64_t>(id)) >> 32U), shards);
}

std::vector<Id> drop_repeats(Ids ids, std::int64_t* places) {
  const std::uint64_t salt = random_salt();
  std::vector<std::uint32_t> slots(std::bit_ceil((2 * ids.size()) + 1));  // a place plus one
  const std::size_t mask = slots.size() - 1;
  std::vector<Id> distinct;
  distinct.reserve(ids.size());
  for (const Id id : ids) {
    std::size_t at = mix(static_cast<std::uint64_t>(id) ^ salt) & mask;
    while (slots[at] != 0 && distinct[slots[at] - 1] != id) at = (at + 1) & mask;
    if (slots[at] == 0) {
      distinct.push_back(id);
      slots[at] = static_cast<std::uint32_t>(distinct.size());
    }
    *places++ = slots[at] - 1;
  }
  return distinct;
}

}  // namespace

std::uint64_t random_salt() {
  static const std::uint64_t salt = [] {
    std::random_device source;
    return (std::uint64_t{source()} << 32U) | source();
  }();
  return salt;
}

Routing route(Ids ids, std::size_t shards, std::int64_t* places) {
  std::vector<Id> distinct = drop_repeats(ids, places);
  const std::size_t count = distinct.size();
  if (shards == 1) return {.distinct = std::move(distinct), .bounds = {0, count}};

  Routing routing{.distinct = std::vector<Id>(count), .bounds = {}};
  routing.bounds.resize(shards + 1);
  for (const Id id : distinct) ++routing.bounds[shard_of(id, shards) + 1];
  std::partial_sum(routing.bounds.begin(), routing.bounds.end(), routing.bounds.begin());
  std::vector<std::size_t> next = routing.bounds;
  std::vector<std::size_t> moved_to(count);
  for (std::size_t i = 0; i < count; ++i) {
    moved_to[i] = next[shard_of(distinct[i], shards)]++;
    routing.distinct[moved_to[i]] = distinct[i];
  }
  for (std::int64_t& place : std::span(places, ids.size())) {
    place = static_cast<std::int64_t>(moved_to[place]);
  }
  return routing;
}

void sum_rows(const float* rows, std::span<const std::int64_t> places, std::size_t dim,
              std::span<float> sums) {
  std::vector<std::uint8_t> is_begun(sums.size() / dim);
  vectorized([&] {
    for (const std::int64_t place : places) {
      float* __restrict sum = &sums[static_cast<std::size_t>(place) * dim];
      const float* __restrict row = std::exchange(rows, rows + dim);
      if (std::exchange(is_begun[place], 1) == 0) {
        for (std::size_t i = 0; i < dim; ++i) sum[i] = 0 + row[i];
      } else {
        for (std::size_t i = 0; i < dim; ++i) sum[i] += row[i];
      }
    }
  });
  for (std::size_t place = 0; place < is_begun.size(); ++place) {
    if (is_begun[place] == 0) std::ranges::fill(sums.subspan(place * dim, dim), 0);
  }
}

}  // namespace servecore::sparse
