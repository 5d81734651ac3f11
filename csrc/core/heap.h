// A range of blocks and their allocator. A ledger has one for its entries, and may have a second
// for an arena: memory elsewhere, such as on a GPU, that this code never touches.
//
// The arena's heap is a scale model of it. Each granule of the model stands for kArenaGranule bytes
// of the arena, and the first granule of a block holds its tag and names its entry.
#pragma once

#include "core/allocator.h"
#include "core/region.h"

namespace servecore {

inline constexpr std::size_t kArenaGranule = 512;

struct ArenaTag {
  Tag tag;
  Ref entry;
};

class Heap : public Allocator<InlineTags> {
 public:
  // Requires: empty lists.
  Heap(FreeLists& lists, Base base, Ref begin, Ref end)
      : Allocator(lists, InlineTags(base, end)), begin_(begin), end_(end) {
    if (begin < end) format(begin, end - begin);
  }

  // These need no lock.
  [[nodiscard]] Ref begin() const { return begin_; }
  [[nodiscard]] Ref end() const { return end_; }
  [[nodiscard]] std::uint32_t granules() const { return end_ - begin_; }

 private:
  Ref begin_;
  Ref end_;
};

}  // namespace servecore
