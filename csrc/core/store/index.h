// A hash table from digests to entries. A bucket is one cache line, with 12 ways:
//
//   | 12 one-byte marks | overflow chain | 12 Refs |
//
// A mark is one byte of its entry's digest, or zero for an empty way. Comparing marks first means
// that a miss, an insert or a removal rarely touches another entry. The table never grows: entries
// that do not fit in their bucket are chained from it.
//
// Readers take no lock. An entry enters or leaves the index by one write to the link that points
// at it, so no half-made change, and no rollback of one, hides any other entry. A reader announces
// an entry in a hazard pointer, and may read it if the link still points at it afterwards.
// tests/native/spin/hits.pml checks this protocol.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "core/base/reduce.h"
#include "core/store/entry.h"

namespace servecore {

// The entries that a reader may be reading. It needs two to step from one chained entry to the
// next.
using Hazards = std::array<Ref, 2>;

class Index {
 public:
  struct alignas(kGranule) Bucket {
    static constexpr std::size_t kWays = 12;
    std::array<std::uint32_t, kWays / 4> marks;
    Ref overflow;
    std::array<Ref, kWays> entries;
  };

  Index(Base base, std::span<Bucket> buckets) : base_(base), buckets_(buckets) {}

  // The two prefetches need no lock.
  void prefetch(const Digest& digest) const { __builtin_prefetch(&bucket_of(digest)); }

  // Starts fetching what a hit on this digest will probably read first.
  void prefetch_entry(const Digest& digest) const {
    const Bucket& bucket = bucket_of(digest);
    if (const unsigned ways = ways_marked(bucket, mark_of(digest)); ways != 0) {
      const Ref ref = load(bucket.entries[std::countr_zero(ways)], std::memory_order_relaxed);
      for (Ref line = 1; line < 5; ++line) __builtin_prefetch(&base_.at<std::byte>(ref + line));
    }
  }

  // Needs no lock. The result stays allocated for as long as `hazards` is left as it is.
  [[nodiscard]] Ref find(const Digest& digest, Hazards& hazards) const {
    return search(digest, [&](const Ref& link, Ref ref, unsigned hazard) {
      store(hazards[hazard], ref);
      return load(link) == ref;
    });
  }

  // The rest require the store's lock, and do not commit.
  [[nodiscard]] Ref find(const Digest& digest) const {
    return search(digest, [](const Ref&, Ref, unsigned) { return true; });
  }

  // Requires: no entry with this digest is in the index.
  void insert(Ref added) {
    Entry& inserted = entry(added);
    Bucket& bucket = bucket_of(inserted.digest);
    if (const unsigned empty = ways_marked(bucket, 0); empty != 0) {
      set_mark(bucket, std::countr_zero(empty), mark_of(inserted.digest));
      base_.set(bucket.entries[std::countr_zero(empty)], added, std::memory_order_release);
    } else {
      inserted.next_in_bucket = kUnchained;  // what a rollback must leave there
      base_.set(inserted.next_in_bucket, bucket.overflow);
      base_.set(bucket.overflow, added, std::memory_order_release);
    }
  }

  // Afterwards, any reader that can still read the entry has it in a hazard pointer. That is why
  // the writes are sequentially consistent. Requires: the entry is in the index.
  void remove(Ref removed) {
    Entry& unlinked = entry(removed);
    Bucket& bucket = bucket_of(unlinked.digest);
    for (unsigned ways = ways_marked(bucket, mark_of(unlinked.digest)); ways != 0;
         ways &= ways - 1) {
      const int way = std::countr_zero(ways);
      if (bucket.entries[way] != removed) continue;
      base_.set(bucket.entries[way], kNone, std::memory_order_seq_cst);
      set_mark(bucket, way, 0);
      return;
    }
    Ref* link = &bucket.overflow;
    while (*link != removed) link = &entry(*link).next_in_bucket;
    base_.set(*link, unlinked.next_in_bucket, std::memory_order_seq_cst);
    base_.set(unlinked.next_in_bucket, kUnchained, std::memory_order_seq_cst);
  }

 private:
  static_assert(sizeof(Bucket) == kGranule);

  // The `next_in_bucket` of an entry that has left its chain. A reader that is on such an entry
  // starts again, since the entry that used to follow it may have been freed.
  static constexpr Ref kUnchained = Tag::kInUse;

  // `protect(link, ref, hazard)` returns whether `ref`, which was read from `link`, is safe to
  // read.
  template <class Protect>
  [[nodiscard]] Ref search(const Digest& digest, Protect protect) const {
    const Bucket& bucket = bucket_of(digest);
    for (unsigned ways = ways_marked(bucket, mark_of(digest)); ways != 0; ways &= ways - 1) {
      const Ref& link = bucket.entries[std::countr_zero(ways)];
      const Ref ref = load(link, std::memory_order_relaxed);
      if (ref != kNone && protect(link, ref, 0) && entry(ref).digest == digest) return ref;
    }
    const Ref* link = &bucket.overflow;
    for (unsigned hazard = 0;; hazard ^= 1U) {
      const Ref ref = load(*link);
      if (ref == kNone) return kNone;
      if (ref == kUnchained || !protect(*link, ref, hazard)) {
        link = &bucket.overflow;
      } else if (entry(ref).digest == digest) {
        return ref;
      } else {
        link = &entry(ref).next_in_bucket;
      }
    }
  }

  static std::uint8_t mark_of(const Digest& digest) {
    const auto mark = static_cast<std::uint8_t>(digest.high);
    return mark == 0 ? 1 : mark;
  }

  void set_mark(Bucket& bucket, unsigned way, std::uint32_t mark) {
    std::uint32_t& word = bucket.marks[way / 4];
    const unsigned shift = way % 4 * 8;
    base_.set(word, (word & ~(0xFFU << shift)) | (mark << shift));
  }

  // Bit i is set if byte i of `word` is zero.
  static unsigned zero_bytes(std::uint64_t word) {
    constexpr std::uint64_t kLowSeven = 0x7F7F7F7F7F7F7F7F;
    const std::uint64_t top_bits = ~(((word & kLowSeven) + kLowSeven) | word | kLowSeven);
    return static_cast<unsigned>(((top_bits >> 7U) * 0x0102040810204080U) >> 56U);
  }

  // Bit i is set if way i has this mark.
  static unsigned ways_marked(const Bucket& bucket, std::uint8_t mark) {
    const auto word = [&](std::size_t i) -> std::uint64_t {
      return load(bucket.marks[i], std::memory_order_relaxed);
    };
    const std::uint64_t pattern = std::uint64_t{0x0101010101010101} * mark;
    return zero_bytes((word(0) | (word(1) << 32U)) ^ pattern) |
           ((zero_bytes(word(2) ^ pattern) & 0xFU) << 8U);
  }

  [[nodiscard]] Bucket& bucket_of(const Digest& digest) const {
    return buckets_[reduce(static_cast<std::uint32_t>(digest.low), buckets_.size())];
  }

  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }

  Base base_;
  std::span<Bucket> buckets_;
};

}  // namespace servecore
