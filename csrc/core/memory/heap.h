// A range of blocks and their allocator. A ledger has one for its entries, and may have a second
// for an arena: memory elsewhere, such as on a GPU, that this code never touches.
//
// The arena's heap is a scale model of it. Each granule of the model stands for kArenaGranule bytes
// of the arena, and the first granule of a block holds its tag and names its entry.
#pragma once

#include <span>
#include <utility>

#include "core/memory/allocator.h"
#include "core/memory/region.h"

namespace servecore {

inline constexpr std::size_t kArenaGranule = 512;

struct ArenaTag {
  Tag tag;
  Ref entry;
};

class Heap : public Allocator<InlineTags> {
 public:
  Heap(FreeLists& lists, Base base, Ref begin, Ref end)
      : Allocator(lists, InlineTags(base, end)), lists_(&lists), begin_(begin), end_(end) {}

  // Frees everything but these blocks, which are distinct and in order. It reads only their sizes,
  // and writes none of those, so it can be run again if it is cut short.
  void reset(std::span<const Ref> kept = {}) {
    *lists_ = {};
    Ref previous = kNone;
    Ref next = begin_;
    for (const Ref block : kept) {
      if (next < block) format(next, block - next, std::exchange(previous, next));
      keep(block, std::exchange(previous, block));
      next = block + size_of(block);
    }
    if (next < end_) format(next, end_ - next, previous);
  }

  // These need no lock.
  [[nodiscard]] Ref begin() const { return begin_; }
  [[nodiscard]] Ref end() const { return end_; }
  [[nodiscard]] std::uint32_t granules() const { return end_ - begin_; }

 private:
  FreeLists* lists_;
  Ref begin_;
  Ref end_;
};

}  // namespace servecore
