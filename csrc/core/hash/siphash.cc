#include "core/hash/siphash.h"

#include <bit>
#include <cstring>

namespace servecore {
namespace {

static_assert(std::endian::native == std::endian::little);

struct SipState {
  std::uint64_t v0, v1, v2, v3;

  void rounds(int count) {
    for (; count > 0; --count) {
      v0 += v1;
      v2 += v3;
      v1 = std::rotl(v1, 13) ^ v0;
      v3 = std::rotl(v3, 16) ^ v2;
      v0 = std::rotl(v0, 32) + v3;
      v2 += v1;
      v1 = std::rotl(v1, 17) ^ v2;
      v3 = std::rotl(v3, 21) ^ v0;
      v2 = std::rotl(v2, 32);
    }
  }

  void absorb(std::uint64_t word) {
    v3 ^= word;
    rounds(2);
    v0 ^= word;
  }

  std::uint64_t squeeze() {
    rounds(4);
    return v0 ^ v1 ^ v2 ^ v3;
  }
};

}  // namespace

Digest siphash(Bytes message, const SipKey& key) {
  SipState state{.v0 = key[0] ^ 0x736F6D6570736575U,
                 .v1 = key[1] ^ 0x646F72616E646F6DU ^ 0xEEU,
                 .v2 = key[0] ^ 0x6C7967656E657261U,
                 .v3 = key[1] ^ 0x7465646279746573U};
  const std::uint64_t size = message.size();
  for (std::uint64_t word = 0; message.size() >= sizeof word;) {
    std::memcpy(&word, message.data(), sizeof word);
    state.absorb(word);
    message = message.subspan(sizeof word);
  }
  std::uint64_t last = size << 56U;
  for (std::size_t i = 0; i < message.size(); ++i) {
    last |= std::to_integer<std::uint64_t>(message[i]) << (8 * i);
  }
  state.absorb(last);
  state.v2 ^= 0xEEU;
  const std::uint64_t low = state.squeeze();
  state.v1 ^= 0xDDU;
  return {.low = low, .high = state.squeeze()};
}

}  // namespace servecore
