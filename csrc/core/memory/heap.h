// A range of the region, with the allocator that manages it. A store has one heap for its entries,
// and may have a second for an arena: memory on a GPU, which the CPU cannot address.
//
// Since tags cannot be written in the arena, its heap is a smaller range of the region that mirrors
// it. Each granule of that heap stands for kArenaGranule bytes of the arena. The first granule of a
// block holds an ArenaTag, which names the entry that owns the block.
#pragma once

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
      : Allocator(lists, base, end), begin_(begin) {}

  // These need no lock.
  [[nodiscard]] Ref begin() const { return begin_; }
  [[nodiscard]] std::uint32_t granules() const { return end() - begin_; }

 private:
  Ref begin_;
};

}  // namespace servecore
