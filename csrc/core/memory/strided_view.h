// A read-only view of a tensor's memory, with any strides. It copies and hashes the elements in
// row-major order. A run is a group of elements that are contiguous in memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "core/base/bytes.h"
#include "core/hash/digest.h"

namespace servecore {

class StridedView {
 public:
  explicit StridedView(Bytes contiguous) : data_(contiguous.data()), size_(contiguous.size()) {}

  // Strides are in bytes, and may be negative or zero.
  StridedView(const std::byte* data, std::size_t item_size, std::span<const std::int64_t> shape,
              std::span<const std::int64_t> strides);

  [[nodiscard]] std::size_t size() const { return size_; }

  [[nodiscard]] std::optional<Bytes> contiguous() const {
    return axes_.empty() ? std::optional(Bytes(data_, size_)) : std::nullopt;
  }

  void copy_to(std::byte* out) const {
    if (axes_.empty()) {
      copy_bytes({data_, size_}, out);
    } else {
      gather(out, 0, size_ / run_);
    }
  }

  // Equals the digest of a contiguous copy, but needs no such copy.
  [[nodiscard]] Digest digest(const DigestPath& path, const Secret& secret) const;

 private:
  struct Axis {
    std::int64_t extent;
    std::int64_t stride;
  };

  // The address of the run with this index in row-major order.
  [[nodiscard]] const std::byte* address_of(std::size_t run) const;
  void gather(std::byte* out, std::size_t first_run, std::size_t runs) const;

  const std::byte* data_;
  std::size_t size_;
  std::size_t run_ = 0;     // bytes in each run
  std::vector<Axis> axes_;  // the axes of the runs, innermost first; empty if contiguous
};

}  // namespace servecore
