#include "core/memory/strided_view.h"

#include <algorithm>
#include <array>

namespace servecore {
namespace {

// `size` is a constant after inlining, which turns the memcpy into one move.
[[gnu::always_inline]] inline void copy_runs(std::byte* out, const std::byte* in,
                                             std::int64_t stride, std::size_t count,
                                             std::size_t size) {
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(out + (i * size), in + (static_cast<std::int64_t>(i) * stride), size);
  }
}

}  // namespace

StridedView::StridedView(const std::byte* data, std::size_t item_size,
                         std::span<const std::int64_t> shape, std::span<const std::int64_t> strides)
    : data_(data), size_(item_size), run_(item_size) {
  for (std::size_t i = shape.size(); i-- > 0;) {
    size_ *= static_cast<std::size_t>(shape[i]);
    if (shape[i] == 1) continue;
    if (axes_.empty() && strides[i] == static_cast<std::int64_t>(run_)) {
      run_ *= static_cast<std::size_t>(shape[i]);
    } else {
      axes_.push_back({.extent = shape[i], .stride = strides[i]});
    }
  }
  if (size_ == 0) axes_.clear();
}

const std::byte* StridedView::address_of(std::size_t run) const {
  std::int64_t offset = 0;
  auto rest = static_cast<std::int64_t>(run);
  for (const Axis& axis : axes_) {
    offset += rest % axis.extent * axis.stride;
    rest /= axis.extent;
  }
  return data_ + offset;
}

void StridedView::gather(std::byte* out, std::size_t first_run, std::size_t runs) const {
  const auto extent = static_cast<std::size_t>(axes_.front().extent);
  const std::int64_t stride = axes_.front().stride;
  while (runs > 0) {
    const std::size_t count = std::min(runs, extent - (first_run % extent));
    const std::byte* in = address_of(first_run);
    switch (run_) {
      case 1: copy_runs(out, in, stride, count, 1); break;
      case 2: copy_runs(out, in, stride, count, 2); break;
      case 4: copy_runs(out, in, stride, count, 4); break;
      case 8: copy_runs(out, in, stride, count, 8); break;
      default: copy_runs(out, in, stride, count, run_);
    }
    out += count * run_;
    first_run += count;
    runs -= count;
  }
}

Digest StridedView::digest(const DigestPath& path, const Secret& secret) const {
  if (axes_.empty()) return path.whole(data_, size_, secret.data());

  struct Cursor {
    const StridedView* view;
    std::size_t next_run;
    std::array<std::byte, 8192> scratch;
  } cursor{.view = this, .next_run = 0, .scratch = {}};

  const auto pull = [](void* state, const std::byte** piece) -> std::size_t {
    auto& [view, next_run, scratch] = *static_cast<Cursor*>(state);
    const std::size_t left = (view->size_ / view->run_) - next_run;
    if (left == 0) return 0;
    const std::size_t runs = std::min(left, scratch.size() / view->run_);
    if (runs <= 1) {
      *piece = view->address_of(next_run++);
      return view->run_;
    }
    view->gather(scratch.data(), next_run, runs);
    next_run += runs;
    *piece = scratch.data();
    return runs * view->run_;
  };
  return path.in_pieces(pull, &cursor, secret.data());
}

}  // namespace servecore
