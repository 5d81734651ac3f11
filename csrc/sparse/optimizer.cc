#include "sparse/optimizer.h"

#include <bit>
#include <cmath>
#include <limits>

#include "core/base/vectorized.h"

namespace servecore::sparse {
namespace {

template <OptimizerKind kMethod, class T>
void descend(const UpdateRule& rule, T* __restrict values, T* __restrict first,
             T* __restrict second, const T* __restrict gradient, std::size_t count) {
  const auto rate = static_cast<T>(rule.rate);
  const auto epsilon = static_cast<T>(rule.epsilon);
  const auto weight_decay = static_cast<T>(rule.weight_decay);
  const auto momentum = static_cast<T>(rule.first_decay);
  const auto first_gain = static_cast<T>(1 - rule.first_decay);
  const auto second_decay = static_cast<T>(rule.second_decay);
  const auto second_gain = static_cast<T>(1 - rule.second_decay);
  for (std::size_t i = 0; i < count; ++i) {
    T direction = gradient[i] + (weight_decay * values[i]);
    if constexpr (kMethod == OptimizerKind::kMomentum) {
      T& velocity = first[i];
      velocity = (momentum * velocity) + direction;
      direction = velocity;
    } else if constexpr (kMethod == OptimizerKind::kAdagrad) {
      T& squares = first[i];
      squares += direction * direction;
      direction /= std::sqrt(squares) + epsilon;
    } else if constexpr (kMethod == OptimizerKind::kAdam) {
      T& mean = first[i];
      T& square = second[i];
      mean += first_gain * (direction - mean);
      square = (second_decay * square) + (second_gain * direction * direction);
      direction = mean / (std::sqrt(square) + epsilon);
    }
    values[i] -= rate * direction;
  }
}

template <class T>
void descend_by_method(const UpdateRule& rule, T* values, const T* gradient, std::size_t count) {
  switch (rule.method) {
    case OptimizerKind::kSgd:
      return descend<OptimizerKind::kSgd, T>(rule, values, nullptr, nullptr, gradient, count);
    case OptimizerKind::kMomentum:
      return descend<OptimizerKind::kMomentum, T>(rule, values, values + count, nullptr, gradient,
                                                  count);
    case OptimizerKind::kAdagrad:
      return descend<OptimizerKind::kAdagrad, T>(rule, values, values + count, nullptr, gradient,
                                                 count);
    case OptimizerKind::kAdam:
      return descend<OptimizerKind::kAdam, T>(rule, values, values + count, values + (2 * count),
                                              gradient, count);
  }
}

template <class Bits, class T>
bool has_no_full_exponent(std::span<const T> values) {
  constexpr auto kExponent = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
  Bits found = 0;
  for (const T value : values) found |= Bits{(std::bit_cast<Bits>(value) & kExponent) == kExponent};
  return found == 0;
}

}  // namespace

bool all_finite(std::span<const float> values) {
  return vectorized([&] { return has_no_full_exponent<std::uint32_t>(values); });
}

bool all_finite(std::span<const double> values) {
  return vectorized([&] { return has_no_full_exponent<std::uint64_t>(values); });
}

void optimize(const UpdateRule& rule, float* values, const float* gradient, std::size_t count) {
  vectorized([&] { descend_by_method(rule, values, gradient, count); });
}

void optimize(const UpdateRule& rule, double* values, const double* gradient, std::size_t count) {
  vectorized([&] { descend_by_method(rule, values, gradient, count); });
}

}  // namespace servecore::sparse
