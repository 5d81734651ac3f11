// SipHash-2-4 with a 128-bit result: a pseudorandom function, and so a MAC, for short messages.
#pragma once

#include <array>
#include <cstdint>

#include "core/base/bytes.h"
#include "core/hash/digest.h"

namespace servecore {

using SipKey = std::array<std::uint64_t, 2>;

Digest siphash(Bytes message, const SipKey& key);

}  // namespace servecore
