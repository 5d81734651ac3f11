// A two-level segregated-fit allocator (TLSF). Allocating and releasing are O(1), and a released
// block is merged with its free neighbours at once. A free block is called a hole.
//
// Invariants:
//  - Blocks cover the heap with no gaps, and no two holes are adjacent.
//  - Every block starts with a Tag. That includes allocated blocks, so their users must leave the
//    first sizeof(Tag) bytes to the allocator.
//  - A hole is on the list of its size class. A class's bit is set exactly if its list is not
//    empty.
//
// Sizes are in granules. Nothing here locks or commits.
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

// All zeros is an allocator with no memory.
struct FreeLists {
  static constexpr unsigned kStepBits = 5;
  static constexpr unsigned kSteps = 1U << kStepBits;  // size classes in each power of two
  static constexpr unsigned kLevels = 33 - kStepBits;

  std::uint32_t free_granules;
  std::uint32_t level_bits;
  std::array<std::uint32_t, kLevels> step_bits;
  std::array<std::array<Ref, kSteps>, kLevels> heads;
};

class Allocator {
 public:
  // `end` is one past the heap's last granule.
  Allocator(FreeLists& lists, Base base, Ref end) : lists_(&lists), base_(base), end_(end) {}

  // Makes the whole heap one hole. Requires: the lists are empty.
  void format(Ref begin) {
    tag_of(begin).size = end_ - begin;
    tag_of(begin).before = kNone;
    link(begin);
  }

  // Returns a hole of at least `size`, or kNone. To stay O(1), it examines only one hole of the
  // size's own class, so it may miss a hole that is less than 1/32 larger than `size`.
  [[nodiscard]] Ref find_hole(std::uint32_t size) const {
    const auto [level, step] = class_of(size);
    const Ref hole = lists_->heads[level][step];
    return hole != kNone && size_of(hole) >= size ? hole : first_above(level, step);
  }

  // Allocates the front of a hole. Requires: the hole has at least `size`.
  Ref take(Ref hole, std::uint32_t size) {
    unlink(hole);
    if (const std::uint32_t spare = size_of(hole) - size; spare > 0) {
      const Ref rest = hole + size;
      base_.set(tag_of(hole).size, size);
      base_.set(tag_of(rest).size, spare);
      base_.set(tag_of(rest).before, hole);
      update_next_tag(rest);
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

  [[nodiscard]] std::uint32_t size_of(Ref block) const { return tag_of(block).size; }
  [[nodiscard]] bool is_free(Ref block) const { return tag_of(block).is_free(); }
  [[nodiscard]] Ref before(Ref block) const { return tag_of(block).before; }
  [[nodiscard]] Ref after(Ref block) const {
    const Ref next = block + size_of(block);
    return next == end_ ? kNone : next;
  }
  [[nodiscard]] std::uint32_t free_granules() const { return lists_->free_granules; }
  [[nodiscard]] Ref end() const { return end_; }

 private:
  struct SizeClass {
    unsigned level;
    unsigned step;
  };

  [[nodiscard]] Tag& tag_of(Ref block) const { return base_.at<Tag>(block); }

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
    Tag& tag = tag_of(block);
    const auto [level, step] = class_of(tag.size);
    Ref& head = lists_->heads[level][step];
    base_.set(tag.previous_free, kNone);
    base_.set(tag.next_free, head);
    if (head != kNone) {
      base_.set(tag_of(head).previous_free, block);
    } else {
      base_.set(lists_->step_bits[level], lists_->step_bits[level] | (1U << step));
      base_.set(lists_->level_bits, lists_->level_bits | (1U << level));
    }
    base_.set(head, block);
    base_.add(lists_->free_granules, tag.size);
  }

  void unlink(Ref block) {
    Tag& tag = tag_of(block);
    if (tag.next_free != kNone) base_.set(tag_of(tag.next_free).previous_free, tag.previous_free);
    if (tag.previous_free != kNone) {
      base_.set(tag_of(tag.previous_free).next_free, tag.next_free);
    } else {
      const auto [level, step] = class_of(tag.size);
      std::uint32_t& steps = lists_->step_bits[level];
      base_.set(lists_->heads[level][step], tag.next_free);
      if (tag.next_free == kNone) base_.set(steps, steps & ~(1U << step));
      if (steps == 0) base_.set(lists_->level_bits, lists_->level_bits & ~(1U << level));
    }
    base_.set(tag.previous_free, Tag::kInUse);
    base_.add(lists_->free_granules, -std::int64_t{tag.size});
  }

  void absorb(Ref block, Ref next) {
    base_.add(tag_of(block).size, size_of(next));
    update_next_tag(block);
  }

  void update_next_tag(Ref block) {
    if (const Ref next = after(block); next != kNone) base_.set(tag_of(next).before, block);
  }

  FreeLists* lists_;
  Base base_;
  Ref end_;
};

}  // namespace servecore
