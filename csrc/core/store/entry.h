// The layout of one cached response in its block of the heap:
//
//   | Entry | request | head | padding | body |
//   ^ 64-byte aligned                  ^ 64-byte aligned
//
// `request` is what a lookup compares byte for byte, and may be empty. `head` and `body` are the
// encoded response, which the store does not interpret. These three and their sizes never change
// once the entry is published, so the holder of a pin may read them without the lock.
//
// In a store with a device arena, an entry may also own one block of the arena.
#pragma once

#include <cstdint>
#include <span>

#include "core/hash/digest.h"
#include "core/memory/allocator.h"
#include "core/memory/region.h"
#include "core/store/epochs.h"

namespace servecore {

struct Links {
  Ref newer;
  Ref older;
};

struct Entry {
  Tag tag;  // belongs to the allocator

  // Guarded by the store's lock.
  Digest digest;
  Links by_recency;
  Ref next_in_bucket;
  std::uint32_t pins;
  std::uint64_t expires_ns;  // zero if it never expires
  std::uint32_t used_at;     // the store's tick at the last use; it wraps, so compare ages
  std::uint16_t model_slot;
  bool listed;  // in the index and both lists; if not, it lives only while pinned
  Links by_model;
  Epoch epoch;
  Scope scope;
  float cost_ns;  // how long the response took to compute

  std::uint64_t request_size;
  std::uint32_t head_size;
  Ref arena_block;  // or kNone
  std::uint64_t body_size;

  static constexpr std::size_t body_offset(std::size_t request_size, std::size_t head_size) {
    return align_up(sizeof(Entry) + request_size + head_size);
  }

  std::span<std::byte> request() { return {start() + sizeof(Entry), request_size}; }
  std::span<std::byte> head() { return {start() + sizeof(Entry) + request_size, head_size}; }
  std::span<std::byte> body() {
    return {start() + body_offset(request_size, head_size), body_size};
  }

 private:
  std::byte* start() { return reinterpret_cast<std::byte*>(this); }
};

static_assert(sizeof(Entry) == 120);

}  // namespace servecore
