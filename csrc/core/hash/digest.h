// XXH3-128 with a secret key, using the widest vector instructions that this CPU has.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace servecore {

struct Digest {
  std::uint64_t low;
  std::uint64_t high;

  bool operator==(const Digest&) const = default;
};

inline constexpr std::size_t kSecretBytes = 192;
using Secret = std::array<std::byte, kSecretBytes>;

// One build of the hash. All builds give the same digests.
struct DigestPath {
  // Points `*piece` at the next part of the input and returns its length; zero ends the input.
  using Pull = std::size_t (*)(void* source, const std::byte** piece);

  const char* name;
  Digest (*whole)(const std::byte* data, std::size_t size, const std::byte* secret);
  Digest (*in_pieces)(Pull pull, void* source, const std::byte* secret);
};

// The paths that this CPU can run, fastest first.
std::span<const DigestPath> digest_paths();

}  // namespace servecore
