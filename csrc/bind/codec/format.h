// The encoding of a tree: a head that describes it, and a body of 64-byte-aligned buffers.
//
//   head    = version value
//   value   = kNone | kFalse | kTrue | kInt int64 | kFloat double
//           | (kBigInt | kStr | kBytes) length data        hexadecimal, UTF-8, raw
//           | (kList | kTuple) count value*
//           | kDict count (value value)*
//           | kNode length name count value*
//           | (kArray | kScalar | kTorch | kDevice) dtype rank extent* data
//   dtype   = code | kNamedDtype length name
//
// Lengths, counts and extents are LEB128, and numbers are little-endian. In a response, a tensor's
// data, and other data longer than kInlineBytes, is the body's next buffer. A request has no body:
// data longer than kInlineBytes is replaced by its digest, unless the cache is exact. Every part
// states its length first, so two trees never have one encoding.
//
// Device tensors' data is not in the body but in a device part, laid out alike, which is in an
// arena or else follows the body. If there is one, the version has kHasDevicePart set, the head
// ends with the part's size as a uint64, and the body is padded to 64 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace servecore::bind {

inline constexpr std::uint8_t kFormatVersion = 1;
inline constexpr std::uint8_t kHasDevicePart = 0x80;
inline constexpr std::uint8_t kNamedDtype = 255;
inline constexpr std::size_t kInlineBytes = 1024;
inline constexpr std::size_t kSharedBytes = 65536;  // from here, RPC shares data and does not copy
inline constexpr std::size_t kMaxDepth = 64;
inline constexpr std::size_t kMaxValues = std::size_t{1} << 24U;

enum class Kind : std::uint8_t {
  kNone,
  kFalse,
  kTrue,
  kInt,
  kFloat,
  kBigInt,
  kStr,
  kBytes,
  kList,
  kTuple,
  kDict,
  kNode,
  kArray,
  kScalar,
  kTorch,
  kDevice,
  // Only in the keys of memoized calls.
  kDefaultArgument,
  kUnboundCall,
  kUnpadded,
};

}  // namespace servecore::bind
