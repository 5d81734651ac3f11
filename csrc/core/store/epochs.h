// Records the epoch at which each name (a model, version or function) was last invalidated, in a
// set-associative table of fixed size.
//
// Epochs come from one counter and are never reused, and a name's epoch never decreases. When a set
// is full, it forgets its oldest name. Every name that is not in its set has the epoch of the name
// that the set forgot last. That can invalidate too much, but never too little. Nothing here locks.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "core/base/reduce.h"
#include "core/memory/region.h"

namespace servecore {

using Epoch = std::uint64_t;
using NameId = std::uint32_t;  // a hash: names that collide are invalidated together

// The names under which an answer can be invalidated.
struct Scope {
  NameId model;
  NameId version;   // a hash of the model and the version together
  NameId function;  // the memoized function, if any
};

class Epochs {
 public:
  struct alignas(kGranule) Set {
    static constexpr std::size_t kWays = 10;
    std::array<NameId, kWays> names;
    std::array<Epoch, kWays> epochs;  // zero marks an unused way
    Epoch forgotten;                  // the epoch of every name that is not in `names`
  };

  explicit Epochs(std::span<Set> sets) : sets_(sets) {}

  [[nodiscard]] Epoch of(const Scope& scope) const {
    return std::max({of(scope.model), of(scope.version), of(scope.function)});
  }

  // Requires: `epoch` is later than any given before.
  void advance(NameId name, Epoch epoch) {
    Set& set = set_of(name);
    std::size_t way = way_of(set, name);
    if (way == Set::kWays) {
      way = static_cast<std::size_t>(std::ranges::min_element(set.epochs) - set.epochs.begin());
      set.forgotten = set.epochs[way];
      set.names[way] = name;
    }
    set.epochs[way] = epoch;
  }

 private:
  [[nodiscard]] Set& set_of(NameId name) const { return sets_[reduce(name, sets_.size())]; }

  static std::size_t way_of(const Set& set, NameId name) {
    return static_cast<std::size_t>(std::ranges::find(set.names, name) - set.names.begin());
  }

  [[nodiscard]] Epoch of(NameId name) const {
    const Set& set = set_of(name);
    const std::size_t way = way_of(set, name);
    return way == Set::kWays ? set.forgotten : set.epochs[way];
  }

  std::span<Set> sets_;
};

}  // namespace servecore
