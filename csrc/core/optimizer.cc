#include "core/optimizer.h"

#include <cmath>

namespace servecore::sparse {
namespace {

template <Method kMethod, class T>
void descend(const Rule& rule, T* __restrict values, const T* __restrict gradient,
             std::size_t count) {
  const auto rate = static_cast<T>(rule.rate);
  const auto epsilon = static_cast<T>(rule.epsilon);
  const auto weight_decay = static_cast<T>(rule.weight_decay);
  const auto momentum = static_cast<T>(rule.first_decay);
  const auto first_gain = static_cast<T>(1 - rule.first_decay);
  const auto second_gain = static_cast<T>(1 - rule.second_decay);
  for (std::size_t i = 0; i < count; ++i) {
    T direction = gradient[i] + (weight_decay * values[i]);
    if constexpr (kMethod == Method::kMomentum) {
      T& velocity = values[count + i];
      velocity = (momentum * velocity) + direction;
      direction = velocity;
    } else if constexpr (kMethod == Method::kAdagrad) {
      T& squares = values[count + i];
      squares += direction * direction;
      direction /= std::sqrt(squares) + epsilon;
    } else if constexpr (kMethod == Method::kAdam) {
      T& mean = values[count + i];
      T& square = values[(2 * count) + i];
      mean += first_gain * (direction - mean);
      square += second_gain * ((direction * direction) - square);
      direction = mean / (std::sqrt(square) + epsilon);
    }
    values[i] -= rate * direction;
  }
}

template <class T>
void descend_by_method(const Rule& rule, T* values, const T* gradient, std::size_t count) {
  switch (rule.method) {
    case Method::kSgd: return descend<Method::kSgd>(rule, values, gradient, count);
    case Method::kMomentum: return descend<Method::kMomentum>(rule, values, gradient, count);
    case Method::kAdagrad: return descend<Method::kAdagrad>(rule, values, gradient, count);
    case Method::kAdam: return descend<Method::kAdam>(rule, values, gradient, count);
  }
}

}  // namespace

void optimize(const Rule& rule, float* values, const float* gradient, std::size_t count) {
  descend_by_method(rule, values, gradient, count);
}

void optimize(const Rule& rule, double* values, const double* gradient, std::size_t count) {
  descend_by_method(rule, values, gradient, count);
}

}  // namespace servecore::sparse
