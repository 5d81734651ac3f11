// Lemire's range reduction, which hash tables use in place of a modulo.
#pragma once

#include <cstddef>
#include <cstdint>

namespace servecore {

// Maps a uniform 32-bit hash to [0, count) without a division.
constexpr std::uint32_t reduce(std::uint32_t hash, std::size_t count) {
  return static_cast<std::uint32_t>((std::uint64_t{hash} * count) >> 32U);
}

}  // namespace servecore
