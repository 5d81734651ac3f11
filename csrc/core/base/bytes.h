// A read-only range of bytes, with a copy and a comparison that are fast for short ranges.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace servecore {

using Bytes = std::span<const std::byte>;

// Most of what a hit copies is short names, for which a call to memcpy costs more than the copy.
[[gnu::always_inline]] inline void copy_bytes(Bytes bytes, std::byte* out) {
  const std::size_t size = bytes.size();
  const auto copy_ends = [&](std::size_t width) __attribute__((always_inline)) {
    std::memcpy(out, bytes.data(), width);
    std::memcpy(out + size - width, bytes.data() + size - width, width);
  };
  if (size > 32) {
    std::memcpy(out, bytes.data(), size);
  } else if (size >= 16) {
    copy_ends(16);
  } else if (size >= 8) {
    copy_ends(8);
  } else if (size >= 4) {
    copy_ends(4);
  } else if (size > 0) {
    out[size / 2] = bytes[size / 2];
    copy_ends(1);
  }
}

// Compares short ranges inline, since a call to memcmp would cost more than the comparison.
[[gnu::always_inline]] inline bool same_bytes(Bytes left, Bytes right) {
  const std::size_t size = left.size();
  const auto same_ends = [&](std::size_t width) __attribute__((always_inline)) {
    return std::memcmp(left.data(), right.data(), width) == 0 &&
           std::memcmp(left.data() + size - width, right.data() + size - width, width) == 0;
  };
  if (size != right.size()) return false;
  if (size > 16) return std::memcmp(left.data(), right.data(), size) == 0;
  if (size >= 8) return same_ends(8);
  if (size >= 4) return same_ends(4);
  return size == 0 || (left[size / 2] == right[size / 2] && same_ends(1));
}

}  // namespace servecore
