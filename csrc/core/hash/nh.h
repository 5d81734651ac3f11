// NH, the universal hash in UMAC and Adiantum, which shrinks a long message before a MAC signs it.
//
// One pass adds a key to a block's 32-bit words, multiplies word i by word i + 128, and sums the
// 64-bit products. For any two different blocks that were chosen without the key, the sums are
// equal with probability at most 2^-32. Four passes under independent keys make that 2^-128.
//
// A sum gives the key away, so it must only ever be input to a MAC.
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
