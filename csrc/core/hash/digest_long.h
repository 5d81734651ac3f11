// XXH3-128 of more than 240 bytes with a 192-byte secret, written from the specification for AVX2
// and AVX-512. Only digest_path.cc includes it.
//
// It gives the same digests as the xxHash library with less work. The specification adds each input
// word to the neighbouring lane's accumulator. Here the words are summed in their own lanes, and
// the sums are swapped once per block. Each stripe is also loaded only once, which matters when it
// straddles two cache lines.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "core/hash/digest.h"

namespace servecore {
// NOLINTBEGIN(portability-*): this is the part that is not meant to be portable
namespace {  // NOLINT: each instruction set needs a copy of its own

#ifdef __AVX512F__
using Lanes = std::uint64_t __attribute__((vector_size(64)));
Lanes multiply_low_halves(Lanes a, Lanes b) {
  return Lanes(_mm512_mul_epu32(__m512i(a), __m512i(b)));
}
Lanes swap_neighbours(Lanes a) { return Lanes(_mm512_shuffle_epi32(__m512i(a), _MM_PERM_BADC)); }
#else
using Lanes = std::uint64_t __attribute__((vector_size(32)));
Lanes multiply_low_halves(Lanes a, Lanes b) {
  return Lanes(_mm256_mul_epu32(__m256i(a), __m256i(b)));
}
Lanes swap_neighbours(Lanes a) { return Lanes(_mm256_shuffle_epi32(__m256i(a), 0x4E)); }
#endif

constexpr std::size_t kStripe = 64;
constexpr std::size_t kVectors = kStripe / sizeof(Lanes);
constexpr std::size_t kSecretStep = 8;
constexpr std::size_t kStripesPerBlock = (kSecretBytes - kStripe) / kSecretStep;
constexpr std::size_t kBlock = kStripe * kStripesPerBlock;

constexpr std::uint64_t kPrime32 = 0x9E3779B1;
constexpr std::uint64_t kPrime64Low = 0x9E3779B185EBCA87;
constexpr std::uint64_t kPrime64High = 0xC2B2AE3D27D4EB4F;
constexpr std::uint64_t kInitial[] = {
    0xC2B2AE3D,         kPrime64Low, kPrime64High,       0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77,  0x27D4EB2F165667C5, kPrime32};

template <class Plain>
Plain load(const void* from) {
  Plain value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

class Accumulators {
 public:
  Accumulators() { std::memcpy(products_, kInitial, kStripe); }

  void add(const std::byte* stripe, const std::byte* secret) {
    for (std::size_t i = 0; i < kVectors; ++i) {
      auto words = load<Lanes>(stripe + (i * sizeof(Lanes)));
      asm("" : "+v"(words));  // stops the compiler from reloading it for each use
      const Lanes keyed = words ^ load<Lanes>(secret + (i * sizeof(Lanes)));
      products_[i] += multiply_low_halves(keyed, keyed >> 32U);
      sums_[i] += words;
      asm("" : "+v"(products_[i]), "+v"(sums_[i]));  // stops reordering, which would spill
    }
  }

  void scramble(const std::byte* secret) {
    const Lanes prime = Lanes{} + kPrime32;
    for (std::size_t i = 0; i < kVectors; ++i) {
      Lanes lanes = total(i);
      lanes ^= (lanes >> 47U) ^ load<Lanes>(secret + (i * sizeof(Lanes)));
      products_[i] =
          multiply_low_halves(lanes, prime) + (multiply_low_halves(lanes >> 32U, prime) << 32U);
      sums_[i] = Lanes{};
    }
  }

  [[nodiscard]] std::uint64_t merge(std::uint64_t hash, const std::byte* secret) const {
    for (std::size_t i = 0; i < kVectors; ++i) {
      const Lanes keyed = total(i) ^ load<Lanes>(secret + (i * sizeof(Lanes)));
      for (std::size_t lane = 0; lane < sizeof(Lanes) / sizeof hash; lane += 2) {
        const auto product = static_cast<unsigned __int128>(keyed[lane]) * keyed[lane + 1];
        hash += static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
      }
    }
    hash = (hash ^ (hash >> 37U)) * 0x165667919E3779F9;
    return hash ^ (hash >> 32U);
  }

 private:
  [[nodiscard]] Lanes total(std::size_t i) const {
    return products_[i] + swap_neighbours(sums_[i]);
  }

  Lanes products_[kVectors];
  Lanes sums_[kVectors]{};
};

Digest digest_long(const std::byte* data, std::size_t size, const std::byte* secret) {
  const std::byte* last_secret = secret + kSecretBytes - kStripe;
  const std::byte* last_stripe = data + size - kStripe;
  Accumulators accumulators;
  for (std::size_t blocks = (size - 1) / kBlock; blocks > 0; --blocks, data += kBlock) {
#pragma GCC unroll 16
    for (std::size_t stripe = 0; stripe < kStripesPerBlock; ++stripe) {
      accumulators.add(data + (stripe * kStripe), secret + (stripe * kSecretStep));
    }
    accumulators.scramble(last_secret);
  }
  for (std::size_t stripe = 0; stripe < (size - 1) % kBlock / kStripe; ++stripe) {
    accumulators.add(data + (stripe * kStripe), secret + (stripe * kSecretStep));
  }
  accumulators.add(last_stripe, last_secret - 7);
  return {.low = accumulators.merge(size * kPrime64Low, secret + 11),
          .high = accumulators.merge(~(size * kPrime64High), last_secret - 11)};
}

}  // namespace
// NOLINTEND(portability-*)
}  // namespace servecore
