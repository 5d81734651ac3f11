// A range of the region, with the allocator that manages it. A store has one heap for its entries,
// and may have a second for an arena: memory on a GPU, which the CPU cannot address.
//
// Since tags cannot be written in the arena, its heap is a smaller range of the region that mirrors
// it. Each granule of that heap stands for kArenaGranule bytes of the arena. The first granule of a
// block holds an ArenaTag, which names the entry that owns the block.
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

class Heap : public Allocator {
 public:
  Heap(FreeLists& lists, Base base, Ref begin, Ref end)
      : Allocator(lists, base, end), lists_(&lists), begin_(begin) {}

  // Frees everything except the `kept` blocks, which must be distinct and in address order. It
  // reads only their sizes and never writes them, so it can be run again if the process dies
  // halfway.
  void reset(std::span<const Ref> kept = {}) {
    *lists_ = {};
    Ref previous = kNone;
    Ref next = begin_;
    for (const Ref block : kept) {
      if (next < block) format(next, block - next, std::exchange(previous, next));
      keep(block, std::exchange(previous, block));
      next = block + size_of(block);
    }
    if (next < end()) format(next, end() - next, previous);
  }

  // These need no lock.
  [[nodiscard]] Ref begin() const { return begin_; }
  [[nodiscard]] std::uint32_t granules() const { return end() - begin_; }

 private:
  FreeLists* lists_;
  Ref begin_;
};

}  // namespace servecore
