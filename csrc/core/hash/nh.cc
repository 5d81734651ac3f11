#include "core/hash/nh.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "core/base/vectorized.h"

namespace servecore {
namespace {

static_assert(std::endian::native == std::endian::little, "hosts must agree on the sums");

constexpr std::size_t kHalfBytes = kNhBlockBytes / 2;

[[gnu::always_inline]] inline std::uint32_t word_at(const std::byte* address) {
  std::uint32_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

void sum_blocks(Bytes data, const std::byte* key, std::byte* out) {
  for (; data.size() >= kNhBlockBytes; data = data.subspan(kNhBlockBytes), out += kNhSumBytes) {
    std::array<std::uint64_t, kNhPasses> sums{};
    for (std::size_t at = 0; at < kHalfBytes; at += sizeof(std::uint32_t)) {
      for (std::size_t pass = 0; pass < kNhPasses; ++pass) {
        const std::byte* words = key + (pass * kNhBlockBytes) + at;
        const std::uint32_t left = word_at(&data[at]) + word_at(words);
        const std::uint32_t right = word_at(&data[at + kHalfBytes]) + word_at(words + kHalfBytes);
        sums[pass] += std::uint64_t{left} * right;
      }
    }
    std::memcpy(out, sums.data(), kNhSumBytes);
  }
}

}  // namespace

void nh(Bytes data, const std::byte* key, std::byte* out) {
  vectorized([&] { sum_blocks(data, key, out); });
}

}  // namespace servecore
