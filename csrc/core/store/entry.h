// The layout of one cached response in its block of the heap:
//
//   | Entry | request | head | padding | body |
//   ^ 64-byte aligned                  ^ 64-byte aligned
//
// `request` is what a lookup compares byte for byte, and may be empty. `head` and `body` are the
// encoded response, which the store does not interpret. These three never change once the entry is
// published, so a reader needs no lock for them.
//
// In a store with a device arena, an entry may also own one block of the arena.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/base/clock.h"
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
  enum class State : std::uint8_t {
    kUnlisted,  // being filled, or removed; it lives only while it is pinned
    kListed,    // in the index, its model's list and the eviction policy
    kRetired,   // removed and unpinned, but a reader may still be copying it
  };

  // The first cache line is guarded by the store's lock. A hit does not touch it, so recording one
  // process's uses does not slow another's hits.
  Tag tag;          // belongs to the allocator
  Links by_policy;  // this and the next three belong to the eviction policy
  std::uint32_t used_at;
  std::uint8_t uses;
  std::uint8_t cost_code;
  std::uint16_t pins;
  Links by_model;  // in its model's list, or in the list of retired entries
  Links by_expiry;
  Scope scope;
  std::uint16_t model_slot;
  std::uint8_t ttl_class;
  State state;

  // The second line is what a hit reads. Only `next_in_bucket` changes after publication.
  Digest digest;
  std::uint64_t expires_ns;  // zero if it never expires
  Epoch epoch;
  std::uint64_t request_size;
  std::uint64_t body_size;
  std::uint32_t head_size;
  Ref arena_block;  // or kNone
  float cost_ns;    // how long the response took to compute
  Ref next_in_bucket;

  [[nodiscard]] bool is_listed() const { return state == State::kListed; }

  // Whether evicting the entry would free nothing yet. Hazard pointers are not consulted.
  [[nodiscard]] bool is_held() const { return pins > 0 || state == State::kRetired; }

  [[nodiscard]] bool is_expired() const { return expires_ns != 0 && expires_ns <= now_ns(); }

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

static_assert(sizeof(Entry) == 2 * kGranule && offsetof(Entry, digest) == kGranule);

}  // namespace servecore
