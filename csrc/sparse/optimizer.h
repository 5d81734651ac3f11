// One update of a run of weights. Each element's result depends on that element alone and no
// operation is fused, so the bits are the same on any machine, however a variable is cut up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace servecore::sparse {

enum class Method : std::uint8_t { kSgd, kMomentum, kAdagrad, kAdam };

// How many numbers of state a method keeps for each weight.
constexpr std::size_t state_count(Method method) {
  return method == Method::kSgd ? 0 : method == Method::kAdam ? 2 : 1;
}

// The schedule and Adam's bias corrections are already in `rate` and `epsilon`.
struct Rule {
  Method method;
  double rate;
  double first_decay;
  double second_decay;
  double epsilon;
  double weight_decay;
};

bool all_finite(std::span<const float> values);
bool all_finite(std::span<const double> values);

// `values` is `count` weights, followed by each of their states in a run of the same length.
void optimize(const Rule& rule, float* values, const float* gradient, std::size_t count);
void optimize(const Rule& rule, double* values, const double* gradient, std::size_t count);

}  // namespace servecore::sparse
