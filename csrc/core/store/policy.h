// What the store needs from an eviction policy. The policies are in core/eviction.
//
// A policy keeps its state in the region: in a table of its own, and in the fields of Entry that
// belong to it. Writes that must happen together go through Base::set(), so that a kill undoes
// them. Every member function requires the store's lock, and a hit calls none of them.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/store/index.h"

namespace servecore {

class StoreState;

class Policy {
 public:
  virtual ~Policy() = default;

  // Starts fetching what add() will touch for this digest.
  virtual void prefetch(const Digest& /*digest*/) const {}

  // These two are part of the caller's transaction.
  virtual void add(Ref entry, bool cost_is_stated) = 0;
  virtual void remove(Ref entry, bool evicted) = 0;

  // The rest commit their own changes.

  // Notes hits, oldest first. It must skip kNone and the entries that are no longer listed.
  virtual void use(std::span<const Ref> entries) = 0;

  // The entry to evict next, or kNone if there is none. With `unpinned`, it is one that has no pin.
  virtual Ref victim(bool unpinned) = 0;

  // Fills the front of `entries` with others that are worth little, and returns how many.
  virtual std::size_t candidates(std::span<Ref> entries) = 0;

  // What keeping a listed entry is worth, for each of its bytes. It is more than zero.
  [[nodiscard]] virtual double worth(Ref entry) const = 0;

  // Whether a range of entries is worth the sum of its bytes, or else as much as its best entry.
  [[nodiscard]] virtual bool worth_adds_up() const = 0;
};

struct PolicyType {
  // The size of the policy's table in a region of this size. The table starts as all zeros.
  std::size_t (*table_bytes)(std::size_t region_bytes);
  std::unique_ptr<Policy> (*attach)(const StoreState& store, std::size_t region_bytes,
                                    std::byte* table);
};

}  // namespace servecore
