// The encoding of a tree: a head that describes it, and a body of 64-byte-aligned buffers.
//
//   head    = version value
//   value   = kNone | kFalse | kTrue | kInt int64 | kFloat double
//           | (kBigInt | kStr | kBytes) length data        hexadecimal, UTF-8, raw
//           | (kList | kTuple) count value*
//           | kDict count (value value)*
//           | kNode length name count value*
//           | (kArray | kScalar | kTorch) dtype rank extent* data
//   dtype   = code | kNamedDtype length name
//
// Lengths, counts and extents are LEB128, and numbers are little-endian. In a response, a tensor's
// data, and other data longer than kInlineBytes, is the body's next buffer. A request has no body:
// data longer than kInlineBytes is replaced by its digest, unless the cache is exact. Every part
// states its length first, so two trees never have one encoding.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <utility>

#include "core/region.h"

namespace servecore::bind {

inline constexpr std::uint8_t kFormatVersion = 1;
inline constexpr std::uint8_t kNamedDtype = 255;
inline constexpr std::size_t kInlineBytes = 1024;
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
  // Only in the keys of memoized calls.
  kDefaultArgument,
  kUnboundCall,
  kUnpadded,
};

struct Malformed : std::invalid_argument {
  explicit Malformed(const std::string& what) : invalid_argument("malformed encoding: " + what) {}
};

// Appends to a buffer that starts on the stack.
class Writer {
 public:
  Writer() : data_(inline_) {}
  ~Writer() {
    if (on_heap()) std::free(data_);
  }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  [[nodiscard]] Bytes bytes() const { return {data_, size_}; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool on_heap() const { return data_ != inline_; }
  void truncate(std::size_t size) { size_ = size; }

  // Hands over the bytes, to be freed with std::free. Requires: on_heap().
  std::byte* release() {
    size_ = 0;
    capacity_ = sizeof inline_;
    return std::exchange(data_, inline_);
  }

  // The result is valid until the next append.
  std::byte* extend(std::size_t count) {
    if (count > capacity_ - size_) [[unlikely]]
      grow(count);
    return data_ + std::exchange(size_, size_ + count);
  }

  void put(Bytes bytes) {
    if (!bytes.empty()) std::memcpy(extend(bytes.size()), bytes.data(), bytes.size());
  }

  template <class Plain>
  void put_plain(const Plain& value) {
    std::memcpy(extend(sizeof value), &value, sizeof value);
  }

  void put_count(std::uint64_t count) {
    for (; count >= 0x80; count >>= 7U) put_plain(static_cast<std::uint8_t>(count | 0x80U));
    put_plain(static_cast<std::uint8_t>(count));
  }

  void put_framed(Bytes bytes) {
    put_count(bytes.size());
    put(bytes);
  }

 private:
  [[gnu::noinline]] void grow(std::size_t count) {
    if (count > PTRDIFF_MAX / 4) throw std::bad_alloc();
    const std::size_t capacity = std::max(size_ + count + sizeof inline_, 2 * capacity_);
    void* grown = std::realloc(on_heap() ? data_ : nullptr, capacity);
    if (grown == nullptr) throw std::bad_alloc();
    if (!on_heap()) std::memcpy(grown, inline_, size_);
    data_ = static_cast<std::byte*>(grown);
    capacity_ = capacity;
  }

  alignas(kGranule) std::byte inline_[2048];
  std::byte* data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = sizeof inline_;
};

// Reads untrusted bytes. Throws Malformed instead of passing the end.
class Reader {
 public:
  explicit Reader(Bytes bytes) : rest_(bytes) {}

  [[nodiscard]] Bytes rest() const { return rest_; }

  Bytes take(std::uint64_t count) {
    if (count > rest_.size()) [[unlikely]]
      throw Malformed("it ends too soon");
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

  template <class Plain>
  Plain take_plain() {
    Plain value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  // Always less than 2^63.
  std::uint64_t take_count() {
    std::uint64_t count = 0;
    for (unsigned shift = 0; shift < 63; shift += 7) {
      const auto part = take_plain<std::uint8_t>();
      count |= std::uint64_t{part & 0x7FU} << shift;
      if (part < 0x80) return count;
    }
    throw Malformed("a length is too large");
  }

  Bytes take_framed() { return take(take_count()); }

 private:
  Bytes rest_;
};

}  // namespace servecore::bind
