// Evicts the least recently used entry.
#pragma once

#include "core/store/policy.h"

namespace servecore {

extern const PolicyType kLru;

}  // namespace servecore
