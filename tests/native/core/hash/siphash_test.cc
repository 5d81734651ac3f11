#include "core/hash/siphash.h"

#include "fixtures.h"

// The key and the messages are the bytes 0, 1, 2 and so on. The digests are OpenSSL's.
TEST(siphash_gives_the_standard_digests) {
  const SipKey key{0x0706050403020100U, 0x0F0E0D0C0B0A0908U};
  const auto of_length = [&](std::size_t size) {
    std::vector<std::byte> message(size);
    for (std::size_t i = 0; i < size; ++i) message[i] = std::byte(i);
    const Digest digest = siphash(message, key);
    return std::pair(__builtin_bswap64(digest.low), __builtin_bswap64(digest.high));
  };
  CHECK(of_length(0) == std::pair(0xA3817F04BA25A8E6U, 0x6DF67214C7550293U));
  CHECK(of_length(1) == std::pair(0xDA87C1D86B99AF44U, 0x347659119B22FC45U));
  CHECK(of_length(15) == std::pair(0x5493E99933B0A811U, 0x7E08EC0F97CFC3D9U));
  CHECK(of_length(16) == std::pair(0x6EE2A4CA67B054BBU, 0xFD3315BF85230577U));
}
