// The fake driver's device address space.
//
// A device address faults if the CPU touches it. Addresses are never reused, so work that outlives
// its memory is always caught.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <map>

#include "misuse.h"

using Address = std::uintptr_t;

enum class Kind { kDevice, kArray, kPinned, kRegistered, kAlias };

struct Range {
  Kind kind;
  int device;  // -1 for host memory
  std::size_t size;
  Address backing;    // the bytes' address for the CPU
  Address on_device;  // their address for a kernel
  std::uint64_t serial = 0;
};

class Memory {
 public:
  Address add(Address start, Range range) {
    range.serial = ++serials_;
    ranges_.emplace(start, range);
    return start;
  }

  // Leaves a gap after each range, so that an overrun never reaches the next one.
  Address new_device_address(std::size_t size) {
    const Address address = next_;
    next_ += (size + 1023) / 512 * 512;
    return address;
  }

  Range remove(Address start, Kind kind) {
    const auto found = ranges_.find(start);
    require(found != ranges_.end() && found->second.kind == kind, kInvalidValue,
            "releases memory that is not live, or is of another kind");
    const Range range = found->second;
    ranges_.erase(found);
    return range;
  }

  // The part of a range from `address` on. Its serial is 0 for pageable memory.
  Range find(Address address, std::size_t size) const {
    auto after = ranges_.upper_bound(address);
    if (after != ranges_.begin()) {
      auto [start, range] = *--after;
      if (const std::size_t offset = address - start; offset < range.size) {
        require(size <= range.size - offset, kInvalidValue, "runs past the end of an allocation");
        range.backing += offset;
        range.on_device += offset;
        return range;
      }
    }
    require(address != 0 && address - base_ >= kSpace, kIllegalAddress,
            "touches device memory that is not allocated");
    require(!overlaps(address, size), kInvalidValue, "spans pageable and page-locked memory");
    return {Kind::kPinned, -1, size, address, 0};
  }

  void* for_kernel(int device, Address address, std::size_t size) const {
    const Range range = find(address, size);
    require(range.on_device == address, kIllegalAddress, "touches memory that is not mapped");
    require(range.device == device || range.device < 0, kIllegalAddress,
            "touches another device's memory");
    return reinterpret_cast<void*>(range.backing);
  }

  bool overlaps(Address start, std::size_t size) const {
    auto after = ranges_.lower_bound(start + size);
    if (after == ranges_.begin()) return false;
    --after;
    return after->first + after->second.size > start;
  }

  static Address map(std::size_t size, int protection) {
    return reinterpret_cast<Address>(
        mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }

 private:
  static constexpr std::size_t kSpace = std::size_t{1} << 37U;

  Address base_ = map(kSpace, PROT_NONE);
  Address next_ = base_;
  std::uint64_t serials_ = 0;
  std::map<Address, Range> ranges_;
};
