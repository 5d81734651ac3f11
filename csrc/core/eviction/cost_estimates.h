// Estimates what computing a response again would cost, from one noisy measurement of it.
//
// Costs are handled as base-2 logarithms. Each model has a typical cost, and a measurement deviates
// from it. The estimate is the typical cost plus the part of the deviation that is trusted. Trust
// is learned from keys that are computed twice: it is the slope of one deviation on the other. So
// noise earns none, and a key that is always slow earns all of it.
//
// Until there is such evidence, a deviation within a factor of two is taken for noise. A larger one
// is trusted if the caller stated it, or once it has been measured several times.
//
// All zeros is valid, and so is any state that a kill leaves.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/eviction/life_table.h"

namespace servecore {

class CostEstimates {
 public:
  // A cost in one byte:  | 7 bits: log2 of the nanoseconds, in thirds | 1 bit: stated |
  using Code = std::uint8_t;
  static constexpr Code kUnknown = 0;

  // The mean logarithm of a model's recent costs.
  struct Typical {
    float mean;
    float count;

    void add(float cost) {
      count = std::min(count + 1, 256.F);
      mean += (cost - mean) / count;
    }
  };

  // The deviations of one doubling.
  struct Band {
    float seen;
    float first_by_second;
    float first_squared;
    float trust;

    void add_pair(float first, float second) {
      first_by_second += first * second;
      first_squared += first * first;
    }
  };

  static constexpr int kBands = 16;  // for measured costs, and as many for stated ones

  struct State {
    Typical of_all;  // serves for a model whose costs are all unknown
    float last_ns;
    std::array<Band, std::size_t{2} * kBands> bands;
  };

  CostEstimates(State& state, std::span<Typical> models) : state_(&state), models_(models) {}

  // Notes a new entry's cost, and returns its code. `earlier` is the code that its key last had.
  Code add(std::uint16_t model, float ns, bool stated, Code earlier) {
    if (ns == 0 && !stated) return kUnknown;
    const float thirds = 3 * std::log2(std::max(ns, stated ? 2.F : kLeastMeasuredNs));
    const auto code =
        static_cast<Code>((std::min(std::lround(thirds), 127L) * 2) + (stated ? 1 : 0));
    Typical& typical = models_[model];
    typical.add(log_of(code));
    state_->of_all.add(log_of(code));
    const float deviation = log_of(code) - typical.mean;
    // The rows of a batch have equal costs, and are one measurement.
    if (ns != state_->last_ns) band_of(code, deviation).seen += 1;
    state_->last_ns = ns;
    if (earlier != kUnknown) {
      // A trusted entry is seldom evicted and computed again, so the pair counts in both orders.
      const float before = log_of(earlier) - typical.mean;
      band_of(earlier, before).add_pair(before, deviation);
      band_of(code, deviation).add_pair(deviation, before);
    }
    return code;
  }

  // In nanoseconds, roughly. It is more than zero.
  [[nodiscard]] float estimate(std::uint16_t model, Code code) const {
    const Typical& typical = models_[model].count == 0 ? state_->of_all : models_[model];
    const float deviation = code == kUnknown ? 0 : log_of(code) - typical.mean;
    return rough_exp2(typical.mean + (band_of(code, deviation).trust * deviation));
  }

  // Recomputes the trust in each band, and then multiplies the evidence by `decay`.
  void update(float decay) {
    for (int index = 0; index < 2 * kBands; ++index) {
      Band& band = state_->bands[index];
      const float middle = static_cast<float>(index % kBands) - ((kBands - 1) / 2.F);
      const bool presumed = std::abs(middle) > 1 && (index >= kBands || band.seen > kFlukes);
      const float prior = kPriorWeight * middle * middle;
      band.trust = std::clamp(
          (band.first_by_second + (presumed ? prior : 0)) / (band.first_squared + prior), 0.F, 1.F);
      band.seen = LifeTable::decayed(band.seen, decay);
      band.first_squared = LifeTable::decayed(band.first_squared, decay);
      band.first_by_second = band.first_squared == 0 ? 0 : band.first_by_second * decay;
    }
  }

 private:
  // Below this, a measurement is mostly of the cache's own work and of the clock.
  static constexpr float kLeastMeasuredNs = 10'000;

  static constexpr float kFlukes = 3;       // so many slow moments prove nothing
  static constexpr float kPriorWeight = 4;  // in keys computed twice

  static float log_of(Code code) { return static_cast<float>(code >> 1U) * (1.F / 3); }

  // Exact at whole numbers and linear between them, so within 6%.
  static float rough_exp2(float exponent) {
    return std::bit_cast<float>(static_cast<std::int32_t>((exponent + 127) * (1U << 23U)));
  }

  [[nodiscard]] Band& band_of(Code code, float deviation) const {
    const int band = std::clamp(static_cast<int>(deviation + (kBands / 2.F)), 0, kBands - 1);
    return state_->bands[((code % 2) * kBands) + band];
  }

  State* state_;
  std::span<Typical> models_;
};

}  // namespace servecore
