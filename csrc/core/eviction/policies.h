// The eviction policies, by the names that users give.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "core/eviction/learned.h"
#include "core/eviction/lru.h"

namespace servecore {

// A shared segment records its policy by its position here.
inline constexpr std::array<std::string_view, 2> kPolicyNames{"lru", "learned"};
inline constexpr std::array kPolicies{&kLru, &kLearned};

// Throws std::out_of_range unless the name is in kPolicyNames.
inline const PolicyType& policy_named(std::string_view name) {
  return *kPolicies.at(std::ranges::find(kPolicyNames, name) - kPolicyNames.begin());
}

}  // namespace servecore
