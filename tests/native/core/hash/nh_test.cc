#include <random>

#include "core/hash/nh.h"
#include "fixtures.h"

namespace {

std::uint64_t little_endian(const std::byte* address, int bytes) {
  std::uint64_t value = 0;
  while (bytes-- > 0) value = (value << 8U) | static_cast<std::uint64_t>(address[bytes]);
  return value;
}

std::uint64_t nh_by_definition(const std::byte* block, const std::byte* key) {
  const auto keyed = [&](int word) {
    return (little_endian(block + (4 * word), 4) + little_endian(key + (4 * word), 4)) %
           (std::uint64_t{1} << 32U);
  };
  std::uint64_t sum = 0;
  for (int word = 0; word < 128; ++word) sum += keyed(word) * keyed(word + 128);
  return sum;
}

}  // namespace

// Each buffer ends where its allocation does, so that ASan sees any access past it.
TEST(nh_follows_its_definition_at_any_size_and_alignment) {
  std::mt19937 random(4);
  const auto noise = [&](std::size_t size) {
    std::vector<std::byte> bytes(size);
    for (std::byte& byte : bytes) byte = std::byte(random());
    return bytes;
  };
  for (const std::size_t size : {0, 1, 1023, 1024, 1025, 2047, 2048, 9000}) {
    for (std::size_t shift = 0; shift < 8; ++shift) {
      const std::size_t sums = size / 1024 * 4;
      const auto data = noise(shift + size);
      const auto key = noise(shift + 4096);
      auto out = noise(shift + (sums * 8));
      nh({data.data() + shift, size}, key.data() + shift, out.data() + shift);
      for (std::size_t i = 0; i < sums; ++i) {
        CHECK(little_endian(&out[shift + (i * 8)], 8) ==
              nh_by_definition(&data[shift + (i / 4 * 1024)], &key[shift + (i % 4 * 1024)]));
      }
    }
  }
}

TEST(nh_wraps_words_at_32_bits_and_sums_at_64) {
  const std::vector<std::byte> ones(kNhKeyBytes, std::byte{0xFF});
  std::array<std::byte, kNhSumBytes> out{};
  nh({ones.data(), kNhBlockBytes}, ones.data(), out.data());
  // 128 * (2^32 - 2)^2 = 2^71 - 2^41 + 2^9
  for (std::size_t pass = 0; pass < kNhPasses; ++pass) {
    CHECK(little_endian(&out[pass * 8], 8) == 0xFFFFFE0000000200U);
  }
}
