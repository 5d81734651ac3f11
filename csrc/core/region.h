// The one mapping that holds a whole cache. Nothing inside it is a pointer: parts refer to each
// other by `Ref`, so the bytes mean the same at any address.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace servecore {

using Bytes = std::span<const std::byte>;

// Most of what a hit copies is a short name, for which calling memcpy costs more than the copy.
[[gnu::always_inline]] inline void copy_bytes(Bytes bytes, std::byte* out) {
  const std::size_t size = bytes.size();
  const auto copy_ends = [&](std::size_t width) __attribute__((always_inline)) {
    std::memcpy(out, bytes.data(), width);
    std::memcpy(out + size - width, bytes.data() + size - width, width);
  };
  if (size > 32) {
    std::memcpy(out, bytes.data(), size);
  } else if (size >= 16) {
    copy_ends(16);
  } else if (size >= 8) {
    copy_ends(8);
  } else if (size >= 4) {
    copy_ends(4);
  } else if (size > 0) {
    out[size / 2] = bytes[size / 2];
    copy_ends(1);
  }
}

// As for copies, a call would cost more than comparing a few bytes.
[[gnu::always_inline]] inline bool same_bytes(Bytes left, Bytes right) {
  const std::size_t size = left.size();
  const auto same_ends = [&](std::size_t width) __attribute__((always_inline)) {
    return std::memcmp(left.data(), right.data(), width) == 0 &&
           std::memcmp(left.data() + size - width, right.data() + size - width, width) == 0;
  };
  if (size != right.size()) return false;
  if (size > 16) return std::memcmp(left.data(), right.data(), size) == 0;
  if (size >= 8) return same_ends(8);
  if (size >= 4) return same_ends(4);
  return size == 0 || (left[size / 2] == right[size / 2] && same_ends(1));
}

// The unit of allocation and alignment: one cache line.
inline constexpr std::size_t kGranule = 64;

// An offset into the region, in granules. Zero is the region's header, so it serves as "none".
using Ref = std::uint32_t;
inline constexpr Ref kNone = 0;

constexpr std::size_t granules_for(std::size_t bytes) { return (bytes + kGranule - 1) / kGranule; }
constexpr std::size_t align_up(std::size_t bytes) { return granules_for(bytes) * kGranule; }

// Maps a uniform 32-bit hash to [0, count) without a division.
constexpr std::uint32_t reduce(std::uint32_t hash, std::size_t count) {
  return static_cast<std::uint32_t>((std::uint64_t{hash} * count) >> 32U);
}

// Turns a Ref into this process's address for it.
class Base {
 public:
  explicit Base(std::byte* address) : address_(address) {}

  template <class T>
  [[nodiscard]] T& at(Ref ref) const {
    return *reinterpret_cast<T*>(address_ + (std::size_t{ref} * kGranule));
  }

 private:
  std::byte* address_;
};

// Zero-filled memory whose pages become resident as they are first written.
class Region {
 public:
  // Throws std::system_error if the kernel refuses the mapping.
  explicit Region(std::size_t bytes);
  // The start of a file, shared with whoever else maps it. Keeps a descriptor of its own.
  Region(std::size_t bytes, int fd);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  [[nodiscard]] Base base() const { return Base(address_); }
  [[nodiscard]] std::byte* data() const { return address_; }
  [[nodiscard]] int fd() const { return fd_; }  // -1 if the region is private
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* address_;
  std::size_t size_;
  int fd_ = -1;
};

}  // namespace servecore
