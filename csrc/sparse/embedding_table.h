// One shard's rows of an embedding table. It takes no lock, and rows are never removed.
//
//   slots_    open addressing, at most half full: a row's number plus one, or zero
//   ids_      by row number
//   values_   by row number: | weights | first state | second state |, each `dim` floats
//   stamps_   by row number: the clock at its last change, with each block's latest beside
//
// A method that runs out of memory throws before it changes any row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "sparse/growable_array.h"
#include "sparse/ids.h"
#include "sparse/optimizer.h"

namespace servecore::sparse {

class Table {
 public:
  // A new row's weights are uniform within `scale` of zero, and its states are zero.
  Table(std::size_t dim, std::size_t states, std::uint64_t seed, float scale);

  [[nodiscard]] std::size_t dim() const { return dim_; }
  [[nodiscard]] std::size_t states() const { return (stride_ / dim_) - 1; }
  [[nodiscard]] Ids ids() const { return {ids_.data(), size_}; }
  [[nodiscard]] std::uint64_t clock() const { return clock_; }

  // Part 0 is the weights. An absent row reads as new, and is added if `create` is set.
  // Requires: part <= states(), as does `assign`.
  void gather(Ids ids, std::size_t part, bool create, float* out);
  void assign(Ids ids, std::size_t part, const float* rows);
  // Requires: state_count(rule.method) == states().
  void update(Ids ids, const Rule& rule, const float* gradients);
  [[nodiscard]] std::vector<Id> changed_since(std::uint64_t clock) const;

 private:
  using Row = std::uint32_t;
  static constexpr Row kAbsent = ~Row{0};
  static constexpr std::size_t kBlockRows = 256;

  [[nodiscard]] std::size_t home_of(Id id) const;
  [[nodiscard]] Row& slot_of(Id id) const;
  [[nodiscard]] float* values_of(Row row) const { return &values_[row * stride_]; }
  std::vector<Row> locate(Ids ids, bool create);
  void reserve(std::size_t rows);
  void initialize(Id id, float* weights) const;
  void prefetch(const std::vector<Row>& rows, std::size_t next, std::size_t floats) const;
  void stamp(Row row) { stamps_[row] = block_stamps_[row / kBlockRows] = clock_; }

  std::size_t dim_;
  std::size_t stride_;
  std::uint64_t seed_;
  float scale_;
  std::uint64_t salt_ = random_salt();
  std::size_t size_ = 0;
  std::size_t mask_ = 0;
  std::uint64_t clock_ = 0;
  Growing<Row> slots_;
  Growing<Id> ids_;
  Growing<float> values_;
  Growing<std::uint64_t> stamps_;
  Growing<std::uint64_t> block_stamps_;
};

}  // namespace servecore::sparse
