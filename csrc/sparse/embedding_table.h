// One shard's rows of an embedding table. It takes no lock, and rows are never removed.
//
//   slots_             a hash table, at most half full, of row numbers plus one; zero is empty
//   ids_               each row's id
//   values_            each row's | weights | first state | second state |, `dim` floats each
//   changed_at_        the clock at each row's last change
//   block_changed_at_  the latest of those in each block of kBlockRows rows
//
// The states are the optimizer's, such as Adam's moments. The clock counts calls to assign() and
// update(). A method that runs out of memory throws before it changes any row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sparse/growable_array.h"
#include "sparse/ids.h"
#include "sparse/optimizer.h"

namespace servecore::sparse {

class EmbeddingTable {
 public:
  // A new row's weights are uniform within `scale` of zero, and its states are zero.
  EmbeddingTable(std::size_t dim, std::size_t states, std::uint64_t seed, float scale);

  [[nodiscard]] std::size_t dim() const { return dim_; }
  [[nodiscard]] std::size_t states() const { return (stride_ / dim_) - 1; }
  [[nodiscard]] Ids ids() const { return {ids_.data(), size_}; }
  [[nodiscard]] std::uint64_t clock() const { return clock_; }

  // Part 0 is the weights, and parts 1 and 2 are the states. An absent row reads as its initial
  // values, and is added if `create` is set. Both functions require: part <= states().
  void gather(Ids ids, std::size_t part, bool create, float* out);
  void assign(Ids ids, std::size_t part, const float* rows);
  // Requires: state_count(rule.method) == states().
  void update(Ids ids, const UpdateRule& rule, const float* gradients);
  [[nodiscard]] std::vector<Id> changed_since(std::uint64_t clock) const;

 private:
  using Row = std::uint32_t;
  static constexpr Row kAbsent = ~Row{0};
  static constexpr std::size_t kBlockRows = 256;

  [[nodiscard]] std::size_t first_slot_of(Id id) const;
  [[nodiscard]] Row& slot_of(Id id) const;
  [[nodiscard]] float* values_of(Row row) const { return &values_[row * stride_]; }
  std::vector<Row> locate(Ids ids, bool create);
  void reserve(std::size_t rows);
  void initialize(Id id, float* weights) const;
  void prefetch(const std::vector<Row>& rows, std::size_t next, std::size_t floats) const;
  void mark_changed(Row row) { changed_at_[row] = block_changed_at_[row / kBlockRows] = clock_; }

  std::size_t dim_;
  std::size_t stride_;
  std::uint64_t seed_;
  float scale_;
  std::uint64_t salt_ = random_salt();
  std::size_t size_ = 0;
  std::size_t mask_ = 0;
  std::uint64_t clock_ = 0;
  GrowableArray<Row> slots_;
  GrowableArray<Id> ids_;
  GrowableArray<float> values_;
  GrowableArray<std::uint64_t> changed_at_;
  GrowableArray<std::uint64_t> block_changed_at_;
};

}  // namespace servecore::sparse
