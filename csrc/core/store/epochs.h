// Records the epoch at which each name (a model, version or function) was last invalidated, in a
// set-associative table of fixed size.
//
// Epochs come from one counter and are never reused, and a name's epoch never decreases. When a set
// is full, it forgets its oldest name. Every name that is not in its set has the epoch of the name
// that the set forgot last. That can invalidate too much, but never too little.
//
// Reading takes no lock. advance() is not journaled, because an epoch that a reader may have seen
// cannot be taken back. Instead, the table is valid after each one of its writes.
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

  // Requires: the store's lock, and `epoch` is later than any given before.
  void advance(NameId name, Epoch epoch) {
    Set& set = set_of(name);
    std::size_t way = way_of(set, name);
    if (way == Set::kWays) {
      way = static_cast<std::size_t>(std::ranges::min_element(set.epochs) - set.epochs.begin());
      store(set.forgotten, set.epochs[way]);
      store(set.names[way], name);
    }
    store(set.epochs[way], epoch);
  }

 private:
  [[nodiscard]] Set& set_of(NameId name) const { return sets_[reduce(name, sets_.size())]; }

  static std::size_t way_of(const Set& set, NameId name) {
    std::size_t way = 0;
    while (way < Set::kWays && load(set.names[way]) != name) ++way;
    return way;
  }

  [[nodiscard]] Epoch of(NameId name) const {
    const Set& set = set_of(name);
    while (true) {
      const std::size_t way = way_of(set, name);
      if (way == Set::kWays) return load(set.forgotten);
      const Epoch epoch = load(set.epochs[way]);
      if (load(set.names[way]) == name) return epoch;  // or else the way went to another name
    }
  }

  std::span<Set> sets_;
};

}  // namespace servecore
