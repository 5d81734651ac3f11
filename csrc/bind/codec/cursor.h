// Writes and reads the primitives of the encoding: bytes, fixed-size numbers and LEB128 counts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

#include "bind/codec/format.h"
#include "core/memory/region.h"

namespace servecore::bind {

struct Malformed : std::invalid_argument {
  explicit Malformed(const std::string& what) : invalid_argument("malformed encoding: " + what) {}
};

[[noreturn, gnu::cold, gnu::noinline]] inline void malformed(const char* what) {
  throw Malformed(what);
}

inline constexpr std::size_t kMaxCountBytes = 10;

// Returns the end of what it wrote. Requires: room for kMaxCountBytes.
[[gnu::always_inline]] inline std::byte* write_count(std::byte* out, std::uint64_t count) {
  for (; count >= 0x80; count >>= 7U) *out++ = static_cast<std::byte>(count | 0x80U);
  *out = static_cast<std::byte>(count);
  return out + 1;
}

// Appends to a buffer that starts on the stack, and moves to the heap when it outgrows that.
class Writer {
 public:
  Writer() : begin_(inline_), end_(inline_), limit_(inline_ + sizeof inline_) {}
  ~Writer() {
    if (on_heap()) std::free(begin_);
  }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  [[nodiscard]] Bytes bytes() const { return {begin_, end_}; }
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(end_ - begin_); }
  [[nodiscard]] bool on_heap() const { return on_heap_; }

  // Writes into the caller's memory until it is full. Requires: nothing was appended yet.
  void start_in(std::span<std::byte> room) {
    begin_ = end_ = room.data();
    limit_ = begin_ + room.size();
  }

  void clear() { end_ = begin_; }

  // Hands over the bytes, to be freed with std::free. Requires: on_heap().
  std::byte* release() {
    std::byte* bytes = begin_;
    on_heap_ = false;
    start_in(inline_);
    return bytes;
  }

  // reserve() and commit() append several parts with one bounds check. Write up to `count` bytes at
  // the result, then pass the end of what was written to commit().
  [[gnu::always_inline]] std::byte* reserve(std::size_t count) {
    if (count > static_cast<std::size_t>(limit_ - end_)) grow(count);
    return end_;
  }
  void commit(std::byte* end) { end_ = end; }

  // The result is valid until the next append.
  [[gnu::always_inline]] std::byte* extend(std::size_t count) {
    std::byte* start = reserve(count);
    end_ = start + count;
    return start;
  }

  [[gnu::always_inline]] void put(Bytes bytes) { copy_bytes(bytes, extend(bytes.size())); }

  template <class Plain>
  [[gnu::always_inline]] void put_plain(const Plain& value) {
    std::memcpy(extend(sizeof value), &value, sizeof value);
  }

  void put_count(std::uint64_t count) { commit(write_count(reserve(kMaxCountBytes), count)); }

  [[gnu::always_inline]] void put_counted(Kind kind, std::uint64_t count) {
    std::byte* out = reserve(1 + kMaxCountBytes);
    *out = static_cast<std::byte>(kind);
    commit(write_count(out + 1, count));
  }

  void put_framed(Bytes bytes) {
    put_count(bytes.size());
    put(bytes);
  }

 private:
  [[gnu::cold, gnu::noinline]] void grow(std::size_t count) {
    if (count > PTRDIFF_MAX / 4) throw std::bad_alloc();
    const std::size_t used = size();
    const std::size_t capacity = std::max(used + count + sizeof inline_, 2 * used);
    void* grown = std::realloc(on_heap() ? begin_ : nullptr, capacity);
    if (grown == nullptr) throw std::bad_alloc();
    if (!on_heap()) std::memcpy(grown, begin_, used);
    on_heap_ = true;
    begin_ = static_cast<std::byte*>(grown);
    end_ = begin_ + used;
    limit_ = begin_ + capacity;
  }

  alignas(kGranule) std::byte inline_[2048];
  std::byte* begin_;
  std::byte* end_;
  std::byte* limit_;
  bool on_heap_ = false;
};

// Reads untrusted bytes. Throws Malformed instead of passing the end.
class Reader {
 public:
  explicit Reader(Bytes bytes) : next_(bytes.data()), end_(next_ + bytes.size()) {}

  [[nodiscard]] Bytes rest() const { return {next_, end_}; }

  [[gnu::always_inline]] Bytes take(std::uint64_t count) {
    if (count > rest().size()) malformed("it ends too soon");
    return {std::exchange(next_, next_ + count), count};
  }

  template <class Plain>
  [[gnu::always_inline]] Plain take_plain() {
    Plain value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  // Always less than 2^63.
  [[gnu::always_inline]] std::uint64_t take_count() {
    std::uint64_t part = take_plain<std::uint8_t>();
    std::uint64_t count = part & 0x7FU;
    for (unsigned shift = 7; part >= 0x80; shift += 7) {
      if (shift == 63) malformed("a length is too large");
      part = take_plain<std::uint8_t>();
      count |= (part & 0x7FU) << shift;
    }
    return count;
  }

  [[gnu::always_inline]] Bytes take_framed() { return take(take_count()); }

 private:
  const std::byte* next_;
  const std::byte* end_;
};

}  // namespace servecore::bind
