// Hashes device memory where it is. XXH3 is sequential, so a row is cut into leaves that are hashed
// in parallel, and its digest is XXH3-128 of their digests. The last leaf takes the remainder.
#pragma once

#include <vector>

#include "core/hash/digest.h"
#include "cuda/device.h"

namespace servecore::cuda {

inline constexpr std::size_t kLeafBytes = 16384;

// One launch, and then waits for the stream. Requires: contiguous rows of over 1 KiB each.
std::vector<Digest> digest_rows(const Stream& stream, const std::byte* data,
                                std::uint64_t row_bytes, std::uint64_t rows, const Secret& secret);

}  // namespace servecore::cuda
