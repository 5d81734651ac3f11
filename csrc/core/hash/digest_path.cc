// Compiled once for each instruction set. It must call no inline function of external linkage:
// the linker could give this file's AVX-512 copy to callers on a CPU without it.
#include "core/hash/digest.h"

// GCC 12 warns about the placeholder operands in its own AVX-512 intrinsics.
#if defined(__AVX512F__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define XXH_INLINE_ALL
#include <xxhash.h>

#ifdef __AVX2__
#include "core/hash/digest_long.h"
#endif

static_assert(XXH_VERSION_NUMBER >= 801, "xxHash 0.8.1 or newer is required");

namespace servecore {
namespace {

Digest whole(const std::byte* data, std::size_t size, const std::byte* secret) {
#ifdef __AVX2__
  if (size > XXH3_MIDSIZE_MAX) return digest_long(data, size, secret);
#endif
  const XXH128_hash_t hash = XXH3_128bits_withSecret(data, size, secret, kSecretBytes);
  return {.low = hash.low64, .high = hash.high64};
}

Digest in_pieces(DigestPath::Pull pull, void* source, const std::byte* secret) {
  XXH3_state_t state{};
  XXH3_128bits_reset_withSecret(&state, secret, kSecretBytes);
  const std::byte* piece = nullptr;
  while (const std::size_t size = pull(source, &piece)) XXH3_128bits_update(&state, piece, size);
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {.low = hash.low64, .high = hash.high64};
}

}  // namespace

extern const DigestPath DIGEST_SYMBOL;
const DigestPath DIGEST_SYMBOL{.name = DIGEST_NAME, .whole = whole, .in_pieces = in_pieces};

}  // namespace servecore
