// Evicts the entry that is expected to save the least compute for each byte.
#pragma once

#include "core/store/policy.h"

namespace servecore {

extern const PolicyType kLearned;

}  // namespace servecore
