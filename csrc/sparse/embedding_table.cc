#include "sparse/embedding_table.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace servecore::sparse {
namespace {

constexpr std::size_t kMaxDim = std::size_t{1} << 20U;
constexpr std::size_t kPrefetchDistance = 8;  // in rows
constexpr std::size_t kPrefetchedFloats = 256;
constexpr std::size_t kFloatsPerCacheLine = 16;
constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15U;

}  // namespace

EmbeddingTable::EmbeddingTable(std::size_t dim, std::size_t states, std::uint64_t seed, float scale)
    : dim_(dim), stride_(dim * (1 + states)), seed_(mix(seed + kGoldenRatio)), scale_(scale) {
  if (dim == 0 || dim > kMaxDim || states > 2) {
    throw std::invalid_argument("a row has from 1 to 2^20 weights, and up to two states for each");
  }
  reserve(1);
}

void EmbeddingTable::gather(Ids ids, std::size_t part, bool create, float* out) {
  const std::vector<Row> rows = locate(ids, create);
  for (std::size_t i = 0; i < rows.size(); ++i, out += dim_) {
    prefetch(rows, i + kPrefetchDistance, dim_);
    if (rows[i] != kAbsent) {
      std::copy_n(values_of(rows[i]) + (part * dim_), dim_, out);
    } else if (part == 0) {
      initialize(ids[i], out);
    } else {
      std::fill_n(out, dim_, 0.0F);
    }
  }
}

void EmbeddingTable::assign(Ids ids, std::size_t part, const float* rows) {
  const std::vector<Row> found = locate(ids, true);
  ++clock_;
  for (const Row row : found) {
    std::copy_n(rows, dim_, values_of(row) + (part * dim_));
    mark_changed(row);
    rows += dim_;
  }
}

void EmbeddingTable::update(Ids ids, const UpdateRule& rule, const float* gradients) {
  const std::vector<Row> rows = locate(ids, true);
  ++clock_;
  for (std::size_t i = 0; i < rows.size(); ++i, gradients += dim_) {
    prefetch(rows, i + kPrefetchDistance, stride_);
    if (i + kPrefetchDistance < rows.size())
      __builtin_prefetch(&changed_at_[rows[i + kPrefetchDistance]], 1);
    optimize(rule, values_of(rows[i]), gradients, dim_);
    mark_changed(rows[i]);
  }
}

std::vector<Id> EmbeddingTable::changed_since(std::uint64_t clock) const {
  std::vector<Id> changed;
  for (std::size_t start = 0; start < size_; start += kBlockRows) {
    if (block_changed_at_[start / kBlockRows] <= clock) continue;
    for (std::size_t row = start; row < std::min(size_, start + kBlockRows); ++row) {
      if (changed_at_[row] > clock) changed.push_back(ids_[row]);
    }
  }
  return changed;
}

std::size_t EmbeddingTable::first_slot_of(Id id) const {
  return mix(static_cast<std::uint64_t>(id) ^ salt_) & mask_;
}

// The slot that holds the id, or the empty one that would.
EmbeddingTable::Row& EmbeddingTable::slot_of(Id id) const {
  std::size_t at = first_slot_of(id);
  while (slots_[at] != 0 && ids_[slots_[at] - 1] != id) at = (at + 1) & mask_;
  return slots_[at];
}

std::vector<EmbeddingTable::Row> EmbeddingTable::locate(Ids ids, bool create) {
  std::vector<Row> rows(ids.size());
  std::size_t absent = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + (2 * kPrefetchDistance) < ids.size()) {
      __builtin_prefetch(&slots_[first_slot_of(ids[i + (2 * kPrefetchDistance)])]);
      if (const Row next = slots_[first_slot_of(ids[i + kPrefetchDistance])])
        __builtin_prefetch(&ids_[next - 1]);
    }
    rows[i] = slot_of(ids[i]) - 1;  // an empty slot wraps to kAbsent
    absent += rows[i] == kAbsent ? 1 : 0;
  }
  if (!create || absent == 0) return rows;
  reserve(size_ + absent);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] != kAbsent) continue;
    Row& slot = slot_of(ids[i]);
    if (slot == 0) {
      ids_[size_] = ids[i];
      slot = static_cast<Row>(++size_);
      initialize(ids[i], values_of(slot - 1));
    }
    rows[i] = slot - 1;
  }
  return rows;
}

void EmbeddingTable::reserve(std::size_t rows) {
  if (rows >= kAbsent) throw std::length_error("a shard holds under 2^32 rows of a table");
  ids_.reserve(rows);
  values_.reserve(rows * stride_);
  changed_at_.reserve(rows);
  block_changed_at_.reserve((rows / kBlockRows) + 1);
  if (2 * rows <= mask_ + 1) return;
  const std::size_t count = std::bit_ceil(2 * rows);
  {
    GrowableArray<Row> larger;
    larger.reserve(count);
    slots_.swap(larger);
  }
  mask_ = count - 1;
  for (std::size_t row = 0; row < size_; ++row) {
    if (row + kPrefetchDistance < size_)
      __builtin_prefetch(&slots_[first_slot_of(ids_[row + kPrefetchDistance])], 1);
    std::size_t at = first_slot_of(ids_[row]);
    while (slots_[at] != 0) at = (at + 1) & mask_;
    slots_[at] = static_cast<Row>(row + 1);
  }
}

// A row's initial weights depend only on the seed and the id. Checkpoints leave out rows that were
// never used, so this function is part of their format and must not change.
void EmbeddingTable::initialize(Id id, float* weights) const {
  constexpr std::int32_t kLevels = 1 << 24;
  std::uint64_t counter = mix(seed_ ^ static_cast<std::uint64_t>(id));
  for (std::size_t i = 0; i < dim_; ++i) {
    counter += kGoldenRatio;
    const auto level = static_cast<std::int32_t>(mix(counter) >> 40U);
    const float unit = static_cast<float>((2 * level) + 1 - kLevels) / kLevels;  // exact
    weights[i] = scale_ == 0 ? 0 : unit * scale_;
  }
}

// Must be inlined: the compiler would otherwise drop the call as having no effect.
[[gnu::always_inline]] inline void EmbeddingTable::prefetch(const std::vector<Row>& rows,
                                                            std::size_t next,
                                                            std::size_t floats) const {
  if (next >= rows.size() || rows[next] == kAbsent) return;
  const float* values = values_of(rows[next]);
  for (std::size_t i = 0; i < std::min(floats, kPrefetchedFloats); i += kFloatsPerCacheLine) {
    __builtin_prefetch(values + i);
  }
}

}  // namespace servecore::sparse
