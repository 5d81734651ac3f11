// XXH3-128 of more than 240 bytes under a 192-byte secret, from the specification.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

inline std::array<std::uint64_t, 2> xxh3_128(const unsigned char* data, std::size_t size,
                                             const unsigned char* secret) {
  using u64 = std::uint64_t;
  constexpr u64 kPrime32 = 0x9E3779B1, kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F;
  u64 lanes[8] = {
      0xC2B2AE3D,         kPrime1, kPrime2, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x85EBCA77,
      0x27D4EB2F165667C5, kPrime32};
  const auto word = [](const unsigned char* bytes, int index) {
    u64 value;
    std::memcpy(&value, bytes + (8 * index), 8);
    return value;
  };
  const auto accumulate = [&](const unsigned char* stripe, const unsigned char* key) {
    for (int i = 0; i < 8; ++i) {
      const u64 keyed = word(stripe, i) ^ word(key, i);
      lanes[i ^ 1] += word(stripe, i);
      lanes[i] += (keyed & 0xFFFFFFFF) * (keyed >> 32U);
    }
  };
  const auto merge = [&](const unsigned char* key, u64 sum) {
    for (int i = 0; i < 8; i += 2) {
      const auto product = __uint128_t{lanes[i] ^ word(key, i)} * (lanes[i + 1] ^ word(key, i + 1));
      sum += static_cast<u64>(product) ^ static_cast<u64>(product >> 64U);
    }
    sum = (sum ^ (sum >> 37U)) * 0x165667919E3779F9;
    return sum ^ (sum >> 32U);
  };

  for (std::size_t stripe = 0; stripe < (size - 1) / 64; ++stripe) {
    accumulate(data + (64 * stripe), secret + (8 * (stripe % 16)));
    if (stripe % 16 != 15) continue;
    for (int i = 0; i < 8; ++i) {
      lanes[i] = (lanes[i] ^ (lanes[i] >> 47U) ^ word(secret + 128, i)) * kPrime32;
    }
  }
  accumulate(data + size - 64, secret + 121);
  return {merge(secret + 11, size * kPrime1), merge(secret + 117, ~(size * kPrime2))};
}
