// NH, the universal hash in UMAC and Adiantum. It shortens a long message before a MAC signs it.
//
// One pass adds a key to a block's 32-bit words, multiplies word i by word i + 128, and sums the
// 64-bit products. For any two different blocks that were chosen without knowing the key, the sums
// are equal with probability at most 2^-32. Four passes with independent keys make that 2^-128.
//
// The sums leak the key, so they must only ever be used as input to a MAC.
#pragma once

#include <cstddef>

#include "core/base/bytes.h"

namespace servecore {

inline constexpr std::size_t kNhBlockBytes = 1024;
inline constexpr std::size_t kNhPasses = 4;
inline constexpr std::size_t kNhKeyBytes = kNhPasses * kNhBlockBytes;
inline constexpr std::size_t kNhSumBytes = kNhPasses * 8;

// Writes kNhSumBytes to `out` for each whole block of `data`. Requires: a key of kNhKeyBytes.
void nh(Bytes data, const std::byte* key, std::byte* out);

}  // namespace servecore
