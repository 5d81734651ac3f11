// A two-level segregated-fit allocator (TLSF): allocate and release are O(1), and release merges a
// block with its free neighbours at once.
//
// Invariants:
//  - Blocks tile the heap, and no two free blocks touch.
//  - A free block is on the list of its size class; a bit is set exactly if its list is not empty.
//  - The allocator reads and writes tags only, never the memory that it hands out. `Tags` says
//    where tags live, so the same code can manage memory that this CPU cannot address.
//
// Sizes are in granules. Nothing here locks.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/memory/region.h"

namespace servecore {

struct Tag {
  static constexpr Ref kInUse = std::numeric_limits<Ref>::max();

  std::uint32_t size;
  Ref before;  // the block that ends where this one starts
  Ref next_free;
  Ref previous_free;  // kInUse unless the block is free

  [[nodiscard]] bool is_free() const { return previous_free != kInUse; }
};

// Keeps each tag in the first bytes of its block, so a block's Ref is also its place.
class InlineTags {
 public:
  InlineTags(Base base, Ref end) : base_(base), end_(end) {}

  Tag& operator[](Ref block) const { return base_.at<Tag>(block); }

  // The block that starts where this one ends, or kNone.
  [[nodiscard]] Ref after(Ref block) const {
    const Ref next = block + (*this)[block].size;
    return next == end_ ? kNone : next;
  }

  // Names the block that will start `offset` granules into `block`.
  static Ref split(Ref block, std::uint32_t offset) { return block + offset; }

  // Forgets the name of a block that is being merged into the one before it.
  static void merge(Ref /*absorbed*/) {}

 private:
  Base base_;
  Ref end_;
};

// All zeros is an allocator with no memory.
struct FreeLists {
  static constexpr unsigned kStepBits = 5;
  static constexpr unsigned kSteps = 1U << kStepBits;  // classes to each power of two
  static constexpr unsigned kLevels = 33 - kStepBits;

  std::uint32_t free_granules;
  std::uint32_t level_bits;
  std::array<std::uint32_t, kLevels> step_bits;
  std::array<std::array<Ref, kSteps>, kLevels> heads;
};

template <class Tags>
class Allocator {
 public:
  Allocator(FreeLists& lists, Tags tags) : lists_(&lists), tags_(tags) {}

  // These lay out a heap from its start, on empty lists. A kept block has its size already.
  void format(Ref block, std::uint32_t size, Ref previous = kNone) {
    tags_[block].size = size;
    tags_[block].before = previous;
    link(block);
  }
  void keep(Ref block, Ref previous) {
    tags_[block].before = previous;
    tags_[block].previous_free = Tag::kInUse;
  }

  // Returns a block of exactly `size`, or kNone. To stay O(1) it looks at one block of the size's
  // own class, so it may pass over a hole that is less than 1/32 larger than `size`.
  Ref allocate(std::uint32_t size) {
    const auto [level, step] = class_of(size);
    Ref hole = lists_->heads[level][step];
    if (hole == kNone || tags_[hole].size < size) hole = first_above(level, step);
    return hole == kNone ? kNone : take(hole, size);
  }

  // Allocates the front of one particular hole. Requires: it is free and has at least `size`.
  Ref take(Ref hole, std::uint32_t size) {
    unlink(hole);
    if (const std::uint32_t spare = tags_[hole].size - size; spare > 0) {
      const Ref rest = tags_.split(hole, size);
      tags_[hole].size = size;
      tags_[rest].size = spare;
      tags_[rest].before = hole;
      tell_next(rest);
      link(rest);
    }
    return hole;
  }

  // Frees a block and returns the hole that it is now part of.
  Ref release(Ref block) {
    if (const Ref next = after(block); next != kNone && is_free(next)) {
      unlink(next);
      absorb(block, next);
    }
    if (const Ref previous = before(block); previous != kNone && is_free(previous)) {
      unlink(previous);
      absorb(previous, block);
      block = previous;
    }
    link(block);
    return block;
  }

  // A hole of the largest class, or kNone if the heap is full.
  [[nodiscard]] Ref largest_hole() const {
    if (lists_->level_bits == 0) return kNone;
    const unsigned level = top_bit(lists_->level_bits);
    return lists_->heads[level][top_bit(lists_->step_bits[level])];
  }

  [[nodiscard]] std::uint32_t size_of(Ref block) const { return tags_[block].size; }
  [[nodiscard]] bool is_free(Ref block) const { return tags_[block].is_free(); }
  [[nodiscard]] Ref before(Ref block) const { return tags_[block].before; }
  [[nodiscard]] Ref after(Ref block) const { return tags_.after(block); }
  [[nodiscard]] std::uint32_t free_granules() const { return lists_->free_granules; }

 private:
  struct SizeClass {
    unsigned level;
    unsigned step;
  };

  static unsigned top_bit(std::uint32_t bits) { return 31U - std::countl_zero(bits); }

  static SizeClass class_of(std::uint32_t size) {
    if (size < FreeLists::kSteps) return {.level = 0, .step = size};
    const unsigned shift = top_bit(size) - FreeLists::kStepBits;
    return {.level = shift + 1, .step = (size >> shift) - FreeLists::kSteps};
  }

  [[nodiscard]] Ref first_above(unsigned level, unsigned step) const {
    std::uint32_t steps = lists_->step_bits[level] & (~1U << step);
    if (steps == 0) {
      const std::uint32_t levels = lists_->level_bits & (~1U << level);
      if (levels == 0) return kNone;
      level = std::countr_zero(levels);
      steps = lists_->step_bits[level];
    }
    return lists_->heads[level][std::countr_zero(steps)];
  }

  void link(Ref block) {
    Tag& tag = tags_[block];
    const auto [level, step] = class_of(tag.size);
    Ref& head = lists_->heads[level][step];
    tag.previous_free = kNone;
    tag.next_free = head;
    if (head != kNone) tags_[head].previous_free = block;
    head = block;
    lists_->step_bits[level] |= 1U << step;
    lists_->level_bits |= 1U << level;
    lists_->free_granules += tag.size;
  }

  void unlink(Ref block) {
    Tag& tag = tags_[block];
    if (tag.next_free != kNone) tags_[tag.next_free].previous_free = tag.previous_free;
    if (tag.previous_free != kNone) {
      tags_[tag.previous_free].next_free = tag.next_free;
    } else {
      const auto [level, step] = class_of(tag.size);
      lists_->heads[level][step] = tag.next_free;
      if (tag.next_free == kNone) lists_->step_bits[level] &= ~(1U << step);
      if (lists_->step_bits[level] == 0) lists_->level_bits &= ~(1U << level);
    }
    tag.previous_free = Tag::kInUse;
    lists_->free_granules -= tag.size;
  }

  void absorb(Ref block, Ref next) {
    tags_[block].size += tags_[next].size;
    tags_.merge(next);
    tell_next(block);
  }

  void tell_next(Ref block) {
    if (const Ref next = after(block); next != kNone) tags_[next].before = block;
  }

  FreeLists* lists_;
  Tags tags_;
};

}  // namespace servecore
