// Names a tier's entries and seals their values, so that a value that was damaged, moved or written
// by anyone else is detected. This is stored data: the disk tier's format includes it.
//
//   sealed value = SealedHeader encoding
//   name         = the low half of SipHash(the high half of the key's digest)
//   mac          = SipHash(the rest of the header, the key's digest, short(request),
//   short(encoding)) short(data)  = its length, the NH sums of its whole blocks, and its remaining
//   bytes
//
// The digest has no epoch in it. The MAC covers the request, so two keys that have the same name or
// digest can replace each other's entries, but cannot read them.
#pragma once

#include <array>
#include <cstdint>

#include "core/hash/nh.h"
#include "core/hash/siphash.h"
#include "core/store.h"

namespace servecore::bind {

// Identifies the fleet's invalidations that the writer had seen.
using TokensDigest = std::array<std::byte, 16>;

struct SealedHeader {
  static constexpr std::uint32_t kVersion = 1;

  Digest mac;
  std::uint32_t version;
  float cost_ns;
  std::int64_t name;
  std::uint64_t size;       // of the encoding
  std::uint64_t ttl_ns;     // zero if it never expires
  std::int64_t written_ns;  // since 1970
  TokensDigest tokens;
};

static_assert(sizeof(SealedHeader) == 72);

// Needs no GIL.
class Sealer {
 public:
  struct Keys {
    SipKey name;
    SipKey mac;
    std::array<std::byte, kNhKeyBytes> nh;
  };

  explicit Sealer(const Keys& keys) : keys_(keys) {}

  // `id` is from UseSet::id_of().
  [[nodiscard]] std::int64_t name(std::uint64_t id) const;
  [[nodiscard]] Digest sign(const Key& key, const SealedHeader& header, Bytes encoding) const;

 private:
  Keys keys_;
};

}  // namespace servecore::bind
