// A hash table from digests to entries. A bucket is one cache line, with 12 ways:
//
//   | 12 one-byte marks | overflow chain | 12 Refs |
//
// A mark is one byte of its entry's digest, or zero for an empty way. Comparing marks first means
// that a miss, an insert or a removal rarely touches another entry. The table never grows: entries
// that do not fit in their bucket are chained from it. Nothing here locks.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/base/reduce.h"
#include "core/store/entry.h"

namespace servecore {

class Index {
 public:
  struct alignas(kGranule) Bucket {
    static constexpr std::size_t kWays = 12;
    std::array<std::uint8_t, kWays> marks;
    Ref overflow;
    std::array<Ref, kWays> entries;
  };

  Index(Base base, std::span<Bucket> buckets) : base_(base), buckets_(buckets) {}

  void clear() { std::ranges::fill(buckets_, Bucket{}); }

  // Safe without the lock.
  void prefetch(const Digest& digest) const { __builtin_prefetch(&bucket_of(digest)); }

  // Starts fetching the entry that find() will probably want.
  void prefetch_entry(const Digest& digest) const {
    const Bucket& bucket = bucket_of(digest);
    if (const unsigned ways = ways_marked(bucket, mark_of(digest)); ways != 0) {
      const auto* start = &base_.at<std::byte>(bucket.entries[std::countr_zero(ways)]);
      for (std::size_t line = 0; line < 4; ++line) __builtin_prefetch(start + (line * kGranule));
    }
  }

  [[nodiscard]] Ref find(const Digest& digest) const {
    const Bucket& bucket = bucket_of(digest);
    for (unsigned ways = ways_marked(bucket, mark_of(digest)); ways != 0; ways &= ways - 1) {
      const Ref candidate = bucket.entries[std::countr_zero(ways)];
      if (entry(candidate).digest == digest) return candidate;
    }
    Ref chained = bucket.overflow;
    while (chained != kNone && entry(chained).digest != digest) {
      chained = entry(chained).next_in_bucket;
    }
    return chained;
  }

  // Requires: no entry with this digest is in the index.
  void insert(Ref added) {
    Bucket& bucket = bucket_of(entry(added).digest);
    if (const unsigned empty = ways_marked(bucket, 0); empty != 0) {
      bucket.marks[std::countr_zero(empty)] = mark_of(entry(added).digest);
      bucket.entries[std::countr_zero(empty)] = added;
    } else {
      entry(added).next_in_bucket = bucket.overflow;
      bucket.overflow = added;
    }
  }

  // Requires: the entry is in the index.
  void remove(Ref removed) {
    const Digest& digest = entry(removed).digest;
    Bucket& bucket = bucket_of(digest);
    for (unsigned ways = ways_marked(bucket, mark_of(digest)); ways != 0; ways &= ways - 1) {
      if (bucket.entries[std::countr_zero(ways)] == removed) {
        bucket.marks[std::countr_zero(ways)] = 0;
        return;
      }
    }
    Ref* link = &bucket.overflow;
    while (*link != removed) link = &entry(*link).next_in_bucket;
    *link = entry(removed).next_in_bucket;
  }

 private:
  static_assert(sizeof(Bucket) == kGranule && std::endian::native == std::endian::little);

  static std::uint8_t mark_of(const Digest& digest) {
    const auto mark = static_cast<std::uint8_t>(digest.high);
    return mark == 0 ? 1 : mark;
  }

  // Bit i is set if byte i of `word` is zero.
  static unsigned zero_bytes(std::uint64_t word) {
    constexpr std::uint64_t kLowSeven = 0x7F7F7F7F7F7F7F7F;
    const std::uint64_t top_bits = ~(((word & kLowSeven) + kLowSeven) | word | kLowSeven);
    return static_cast<unsigned>(((top_bits >> 7U) * 0x0102040810204080U) >> 56U);
  }

  // Bit i is set if way i has this mark.
  static unsigned ways_marked(const Bucket& bucket, std::uint8_t mark) {
    std::uint64_t first = 0;
    std::uint32_t last = 0;
    std::memcpy(&first, bucket.marks.data(), sizeof first);
    std::memcpy(&last, bucket.marks.data() + sizeof first, sizeof last);
    const std::uint64_t pattern = std::uint64_t{0x0101010101010101} * mark;
    return zero_bytes(first ^ pattern) | ((zero_bytes(last ^ pattern) & 0xFU) << 8U);
  }

  [[nodiscard]] Bucket& bucket_of(const Digest& digest) const {
    return buckets_[reduce(static_cast<std::uint32_t>(digest.low), buckets_.size())];
  }

  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }

  Base base_;
  std::span<Bucket> buckets_;
};

}  // namespace servecore
