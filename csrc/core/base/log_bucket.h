// Groups numbers on a logarithmic scale.
#pragma once

#include <bit>
#include <cstdint>

namespace servecore {

// Two buckets for each doubling. They start at 0, 1, 2, 3, 4, 6, 8, 12, 16 and so on.
constexpr unsigned log_bucket(std::uint64_t value) {
  const unsigned shift = std::bit_width(value | 2U) - 2;
  return (2 * shift) + static_cast<unsigned>(value >> shift);
}

static_assert(log_bucket(3) == 3 && log_bucket(6) == 5);

}  // namespace servecore
