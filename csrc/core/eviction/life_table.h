// Learns how soon keys of one class are used again, and from that what holding one is worth at each
// age. The measure is LHD's hit density (Beckmann, Chen and Cidon, 2018): hits per unit of time
// held.
//
// A key that has not come back yet says only that its wait is at least its age. As in an actuary's
// life table, it counts as being at risk up to that age, and for nothing after it.
//
// All zeros is an empty table, and so is valid. So is any state that a kill leaves.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/base/log_bucket.h"

namespace servecore {

class LifeTable {
 public:
  // Ages are grouped into buckets, two for each doubling.
  static constexpr unsigned kBuckets = 64;

  void count_reuse(std::uint32_t age) { reused_[log_bucket(age)] += 1; }
  void count_forgotten(std::uint32_t age) { forgotten_[log_bucket(age)] += 1; }

  // A sample of the keys that are still waiting. It stands for `keys` of them.
  void count_waiting(std::uint32_t age, float keys) { waiting_[log_bucket(age)] += keys; }

  // More than zero, once update() has run. It falls slightly within a bucket, to break ties.
  [[nodiscard]] float density(std::uint32_t age) const {
    const unsigned bucket = log_bucket(age);
    return density_[bucket] * (1 - (static_cast<float>(age) / (256 * width_of(bucket))));
  }

  // Recomputes the densities, and returns the chance that a key is ever used again. The samples of
  // waiting keys add up to `censuses` counts of them all. `prior` is the chance of a use that each
  // bucket has even if none was seen there.
  float update(float censuses, float prior) {
    // A run of buckets, for a key that has reached its start.
    struct Span {
      float hits;
      float time;
      float survival;
    };
    // The best horizon from one bucket takes in each following span that is denser. So one stack of
    // spans, built from the oldest age down, gives every bucket's density.
    std::array<Span, kBuckets> spans;  // NOLINT(*-member-init)
    unsigned depth = 0;
    float at_risk = 0;
    float never = 1;
    for (unsigned bucket = kBuckets; bucket-- > 0;) {
      const float censored = forgotten_[bucket] + (waiting_[bucket] / censuses);
      at_risk += reused_[bucket] + censored;
      const float exposed = at_risk - (censored / 2) + 1;
      const float hazard = std::min(((reused_[bucket] + kPseudoCount) / exposed) + prior, 0.99F);
      never *= 1 - reused_[bucket] / exposed;
      Span span{
          .hits = hazard, .time = (1 - (hazard / 2)) * width_of(bucket), .survival = 1 - hazard};
      for (; depth > 0; --depth) {
        const Span& next = spans[depth - 1];
        if (next.hits * span.time <= span.hits * next.time) break;
        span = {.hits = span.hits + (span.survival * next.hits),
                .time = span.time + (span.survival * next.time),
                .survival = span.survival * next.survival};
      }
      spans[depth++] = span;
      density_[bucket] = span.hits / span.time;
    }
    return 1 - never;
  }

  // Multiplies the counts of finished waits, and the samples of unfinished ones.
  void decay(float finished, float waiting) {
    for (unsigned bucket = 0; bucket < kBuckets; ++bucket) {
      reused_[bucket] = decayed(reused_[bucket], finished);
      forgotten_[bucket] = decayed(forgotten_[bucket], finished);
      waiting_[bucket] = decayed(waiting_[bucket], waiting);
    }
  }

  // Stops short of the subnormal numbers, which are slow.
  static float decayed(float count, float factor) { return count < 1e-6F ? 0 : count * factor; }

 private:
  static constexpr float kPseudoCount = 0.05F;  // of uses in each bucket

  static constexpr float width_of(unsigned bucket) {
    return static_cast<float>(1U << (std::max(bucket / 2, 1U) - 1));
  }

  using Row = std::array<float, kBuckets>;
  Row reused_;
  Row forgotten_;
  Row waiting_;
  Row density_;
};

static_assert(log_bucket(UINT32_MAX) == LifeTable::kBuckets - 1);

}  // namespace servecore
