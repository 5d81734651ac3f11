// An array that grows with mremap, so it is never copied and never held twice. Pages that were
// never written use no memory.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <new>
#include <utility>

namespace servecore::sparse {

// New elements are zero.
template <class T>
class GrowableArray {
 public:
  GrowableArray() = default;
  GrowableArray(const GrowableArray&) = delete;
  GrowableArray& operator=(const GrowableArray&) = delete;
  ~GrowableArray() {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  void swap(GrowableArray& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  // Throws std::bad_alloc, having changed nothing.
  void reserve(std::size_t count) {
    if (count <= bytes_ / sizeof(T)) return;
    if (count > std::numeric_limits<std::size_t>::max() / 4 / sizeof(T)) throw std::bad_alloc();
    std::size_t bytes = std::max(count * sizeof(T), 2 * bytes_);
    const std::size_t unit = bytes < kHugeFrom ? kSmallUnit : kHugePage;
    bytes = (bytes + unit - 1) / unit * unit;
    void* address = data_ != nullptr ? mremap(data_, bytes_, bytes, MREMAP_MAYMOVE)
                                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    if (bytes >= kHugeFrom) madvise(address, bytes, MADV_HUGEPAGE);
    data_ = static_cast<T*>(address);
    bytes_ = bytes;
  }

  [[nodiscard]] T* data() const { return data_; }
  T& operator[](std::size_t index) const { return data_[index]; }

 private:
  static constexpr std::size_t kSmallUnit = std::size_t{64} << 10U;
  static constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  static constexpr std::size_t kHugeFrom = 2 * kHugePage;  // so a part-used huge page wastes little

  T* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace servecore::sparse
