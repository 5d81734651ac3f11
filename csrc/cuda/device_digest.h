// Hashes device memory on the device. XXH3 is sequential, so each row is cut into leaves of
// kLeafBytes that are hashed in parallel. The last leaf also takes the remainder. The row's digest
// is the XXH3-128 of its leaves' digests.
#pragma once

#include <vector>

#include "core/hash/digest.h"
#include "cuda/device.h"

namespace servecore::cuda {

inline constexpr std::size_t kLeafBytes = 16384;

// Hashes all the rows with one kernel launch, and waits for the stream. Requires: the rows are
// contiguous, and each is over 1 KiB.
std::vector<Digest> digest_rows(const Stream& stream, const std::byte* data,
                                std::uint64_t row_bytes, std::uint64_t rows, const Secret& secret);

}  // namespace servecore::cuda
