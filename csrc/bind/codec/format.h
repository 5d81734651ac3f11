// The encoding of a tree of Python values: a head that describes the tree, and a body of
// 64-byte-aligned buffers.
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
// Lengths, counts and extents are LEB128, and numbers are little-endian. A node is an instance of a
// class that the Python hooks split into children. Every part states its length first, so different
// trees never have the same encoding.
//
// In a response, a tensor's data is the body's next buffer, and so is any other data longer than
// kInlineBytes. A request has no body: data longer than kInlineBytes is replaced by its digest,
// unless the cache is exact.
//
// The data of device tensors goes in a separate device part, which is laid out like the body. It is
// kept in the device arena if there is one, and otherwise follows the body. When an encoding has a
// device part, kHasDevicePart is set in its version, its head ends with the part's size as a
// uint64, and its body is padded to a multiple of 64 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace servecore::bind {

inline constexpr std::uint8_t kFormatVersion = 1;
inline constexpr std::uint8_t kHasDevicePart = 0x80;
inline constexpr std::uint8_t kNamedDtype = 255;
inline constexpr std::size_t kInlineBytes = 1024;
inline constexpr std::size_t kZeroCopyBytes = 65536;  // RPC does not copy data of this size or more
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
