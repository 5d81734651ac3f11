// Tells a sweep where to look for a name's entries, so that invalidating a name with no entries
// visits none. Names share cells, so the answer may be too wide, but it is never too narrow. There
// is one cell for each set of the Epochs, and so a cell also covers the names that a set forgets.
// Nothing here locks or commits.
#pragma once

#include <cstdint>
#include <span>

#include "core/base/reduce.h"
#include "core/store/entry.h"

namespace servecore {

class NameCounts {
 public:
  static constexpr std::uint16_t kSeveralModels = UINT16_MAX;

  struct Cell {
    std::uint64_t names;       // how many names in the scopes of listed entries map to this cell
    std::uint16_t model_slot;  // of all those entries, or kSeveralModels
  };

  NameCounts(Base base, std::span<Cell> cells) : base_(base), cells_(cells) {}

  [[nodiscard]] Cell& of(NameId name) const { return cells_[reduce(name, cells_.size())]; }

  void add(const Entry& entry) {
    for (const NameId name : {entry.scope.model, entry.scope.version, entry.scope.function}) {
      Cell& cell = of(name);
      if (cell.model_slot != entry.model_slot) {
        base_.set(cell.model_slot, cell.names == 0 ? entry.model_slot : kSeveralModels);
      }
      base_.add(cell.names, 1);
    }
  }

  void remove(const Entry& entry) {
    for (const NameId name : {entry.scope.model, entry.scope.version, entry.scope.function}) {
      base_.add(of(name).names, -1);
    }
  }

 private:
  Base base_;
  std::span<Cell> cells_;
};

}  // namespace servecore
