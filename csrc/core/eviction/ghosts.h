// Remembers keys whose entries are gone, in 8 bytes each. A key's digest picks a bucket of one
// cache line, which makes room by forgetting the least used of its three oldest ghosts.
//
// A ghost is only a hint: one new key in 8,000 is mistaken for another, and a kill may repeat or
// lose one. Only the high half of the digest is used, which is the same in every epoch.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "core/base/reduce.h"
#include "core/hash/digest.h"
#include "core/memory/region.h"

namespace servecore {

struct alignas(8) Ghost {
  std::uint32_t used_at;
  std::uint16_t fingerprint;
  std::uint8_t uses;  // zero if there is no ghost
  std::uint8_t cost;
};

class Ghosts {
 public:
  // Newest first.
  using Bucket = std::array<Ghost, kGranule / sizeof(Ghost)>;

  explicit Ghosts(std::span<Bucket> buckets) : buckets_(buckets) {}

  [[nodiscard]] std::size_t bucket_count() const { return buckets_.size(); }

  [[nodiscard]] Bucket& bucket_of(const Digest& digest) const {
    return buckets_[reduce(static_cast<std::uint32_t>(digest.high >> 32U), buckets_.size())];
  }

  static std::uint16_t fingerprint_of(const Digest& digest) {
    return static_cast<std::uint16_t>(digest.high);
  }

  // Returns the ghost that was forgotten to make room, if any.
  Ghost add(const Digest& digest, Ghost ghost) {
    Bucket& bucket = bucket_of(digest);
    Ghost* last =
        &*std::ranges::min_element(bucket.rbegin(), bucket.rbegin() + 3, {}, &Ghost::uses);
    const Ghost forgotten = *last;
    std::shift_right(bucket.begin(), last + 1, 1);
    bucket.front() = ghost;
    return forgotten;
  }

  // Removes and returns the key's ghost, if any.
  Ghost take(const Digest& digest) {
    Bucket& bucket = bucket_of(digest);
    auto* const found = std::ranges::find(bucket, fingerprint_of(digest), &Ghost::fingerprint);
    if (found == bucket.end()) return {};
    const Ghost ghost = *found;
    *std::shift_left(found, bucket.end(), 1) = {};
    return ghost;
  }

 private:
  std::span<Bucket> buckets_;
};

}  // namespace servecore
