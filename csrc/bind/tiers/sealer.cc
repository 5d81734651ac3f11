#include "bind/tiers/sealer.h"

#include "bind/codec/cursor.h"

namespace servecore::bind {
namespace {

void put_shortened(Writer& out, Bytes data, const std::byte* nh_key) {
  out.put_plain(std::uint64_t{data.size()});
  nh(data, nh_key, out.extend(data.size() / kNhBlockBytes * kNhSumBytes));
  out.put(data.last(data.size() % kNhBlockBytes));
}

}  // namespace

std::int64_t Sealer::name(std::uint64_t id) const {
  return static_cast<std::int64_t>(siphash(std::as_bytes(std::span(&id, 1)), keys_.name).low);
}

Digest Sealer::sign(const Key& key, const SealedHeader& header, Bytes encoding) const {
  Writer message;
  message.put(std::as_bytes(std::span(&header, 1)).subspan(sizeof header.mac));
  message.put_plain(with_epoch(key.digest, key.stamp.epoch));
  put_shortened(message, key.request, keys_.nh.data());
  put_shortened(message, encoding, keys_.nh.data());
  return siphash(message.bytes(), keys_.mac);
}

}  // namespace servecore::bind
