#include "cuda/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>

namespace servecore::cuda {
namespace {

constexpr std::size_t kMaxSeparateCopies = 4;
constexpr std::uint64_t kBytesPerBlock = std::uint64_t{256} << 10U;
constexpr std::size_t kStagingAlignment = 16;  // the copy kernel's widest load
constexpr std::size_t kMaxStagedBatch = std::size_t{16} << 20U;
// Two batches, so that the CPU fills one while the GPU reads the other.
constexpr std::size_t kMaxStagedPerStream = 2 * kMaxStagedBatch;

using Use = Device::Current::Use;

std::size_t staged_size(std::size_t bytes) {
  return (bytes + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
}

std::size_t total_size(std::span<const Scratch> scratch) {
  std::size_t bytes = 0;
  for (const Scratch& one : scratch) bytes += one.get_deleter().size;
  return bytes;
}

}  // namespace

Fence::~Fence() {
  if (!passed_) wait();
}

void Fence::wait() const {
  for (const Mark& mark : marks_) {
    mark.stream.device->try_to([&] { driver.cuEventSynchronize(mark.event.get()); });
  }
}

bool Fence::passed() {
  bool is_done = true;
  bool is_sure = true;
  for (const Mark& mark : marks_) {
    Result result = -1;
    mark.stream.device->try_to([&] { result = driver.cuEventQuery(mark.event.get()); });
    is_done &= result != kNotReady;
    is_sure &= result == kSuccess;
  }
  passed_ = is_sure;  // after a failed query, the destructor still waits
  return is_done;
}

bool Fence::has_streams_of(const Fence& other) const {
  return std::ranges::equal(marks_, other.marks_, {}, &Mark::stream, &Mark::stream);
}

std::size_t Fence::scratch_bytes() const { return total_size(scratch_); }

void Transfer::write_tensor(const Stream& stream, std::byte* to, Bytes from, Location source) {
  add(stream, {.piece = {to, from.data(), from.size()},
               .target = stream.device->ordinal(),
               .source = source});
}

void Transfer::read_tensor(const Stream& stream, std::byte* to, Bytes from, Location target) {
  add(stream, {.piece = {to, from.data(), from.size()},
               .target = target,
               .source = stream.device->ordinal()});
}

void Transfer::add(const Stream& stream, const Copy& copy) {
  if (copy.piece.size == 0) return;
  auto copies = std::ranges::find(streams_, stream, &StreamCopies::stream);
  if (copies == streams_.end()) copies = streams_.insert(copies, {.stream = stream});
  copies->added.push_back(copy);
}

void Transfer::wait_for(const Stream& source) {
  if (std::ranges::find(awaited_, source) == awaited_.end()) awaited_.push_back(source);
}

// Cuts the added copies into batches that stage at most kMaxStagedBatch each. Requires: the device
// is current.
void Transfer::StreamCopies::issue() {
  if (added.empty()) return;
  const std::vector<Copy> copies = std::exchange(added, {});
  stream.refuse_capture();
  std::vector<Copy> batch;
  std::size_t bytes = 0;
  const auto flush = [&] {
    if (bytes != 0) stage(batch, std::exchange(bytes, 0));
    enqueue(batch);
    batch.clear();
  };
  for (const Copy& copy : copies) {
    if (!copy.is_pageable()) {
      batch.push_back(copy);
      continue;
    }
    const auto [to, from, size] = copy.piece;
    for (std::uint64_t done = 0; done < size; done += batch.back().piece.size) {
      if (bytes == kMaxStagedBatch) flush();
      const std::uint64_t part = std::min<std::uint64_t>(size - done, kMaxStagedBatch - bytes);
      batch.push_back({{to + done, from + done, part}, copy.target, copy.source});
      bytes += staged_size(part);
    }
  }
  flush();
}

// Moves the pageable end of each copy into one scratch buffer of `bytes`.
void Transfer::StreamCopies::stage(std::span<Copy> batch, std::size_t bytes) {
  if (total_size(scratch) + bytes > kMaxStagedPerStream) settle();
  std::byte* next = scratch.emplace_back(stream.device->scratch(bytes)).get();
  for (Copy& copy : batch) {
    if (!copy.is_pageable()) continue;
    Piece& piece = copy.piece;
    if (copy.source == kPageableHost) {
      std::memcpy(next, piece.from, piece.size);
      piece.from = next;
      copy.source = kMappedHost;
    } else {
      staged_reads.push_back({piece.to, next, piece.size});
      piece.to = next;
      copy.target = kMappedHost;
    }
    next += staged_size(piece.size);
  }
}

void Transfer::StreamCopies::enqueue(std::span<const Copy> batch) {
  is_pending = true;
  if (batch.size() <= kMaxSeparateCopies || std::ranges::any_of(batch, &Copy::is_between_devices)) {
    for (const Copy& copy : batch) {
      const auto [to, from, size] = copy.piece;
      if (!copy.is_between_devices()) {
        CUDA_CHECK(cuMemcpyAsync, to, from, size, stream.handle);
        continue;
      }
      // Without peer access, cuMemcpyAsync cannot reach memory from cuMemMap or a memory pool. This
      // call reaches any, and the driver may allocate in it.
      const Device::Current current(*stream.device);
      CUDA_CHECK(cuMemcpyPeerAsync, to, Device::get(copy.target).context(), from,
                 Device::get(copy.source).context(), size, stream.handle);
    }
    return;
  }
  std::vector<Piece> blocks;
  for (const Copy& copy : batch) {
    const auto [to, from, size] = copy.piece;
    for (std::uint64_t done = 0; done < size; done += kBytesPerBlock) {
      blocks.push_back({to + done, from + done, std::min(kBytesPerBlock, size - done)});
    }
  }
  const Bytes table = std::as_bytes(std::span(blocks));
  std::byte* mapped = scratch.emplace_back(stream.device->scratch(table.size())).get();
  std::memcpy(mapped, table.data(), table.size());
  std::array<void*, 1> arguments{static_cast<void*>(&mapped)};
  stream.device->launch(Device::Kernel::kCopyPieces, blocks.size(), stream.handle,
                        arguments.data());
}

// Waits for the pending copies, and completes the staged ones.
void Transfer::StreamCopies::settle() {
  if (!is_pending) return;
  const Device::Current current(*stream.device);
  CUDA_CHECK(cuStreamSynchronize, stream.handle);
  is_pending = false;
  for (const auto& [to, from, size] : staged_reads) std::memcpy(to, from, size);
  staged_reads.clear();
  scratch.clear();
}

void Transfer::wait_for_sources() {
  for (const Stream& source : std::exchange(awaited_, {})) {
    const Device::Current current(*source.device);
    source.refuse_capture();
    CUDA_CHECK(cuStreamSynchronize, source.handle);
  }
}

void Transfer::launch() {
  wait_for_sources();
  for (StreamCopies& copies : streams_) {
    if (copies.added.empty()) continue;
    const Device::Current current(*copies.stream.device, Use::kQueueOnly);
    copies.issue();
    if (copies.stream.synchronous) copies.settle();
  }
}

void Transfer::wait() {
  launch();
  for (StreamCopies& copies : streams_) copies.settle();
  streams_.clear();
}

Fence Transfer::fence() {
  Fence fence;
  if (streams_.empty()) return fence;
  const Device::Current first(*streams_.front().stream.device, Use::kQueueOnly);
  launch();
  for (const StreamCopies& copies : streams_) {
    if (!copies.is_pending) continue;
    const Device::Current current(*copies.stream.device, Use::kQueueOnly);
    fence.marks_.push_back({copies.stream, copies.stream.device->event()});
    CUDA_CHECK(cuEventRecord, fence.marks_.back().event.get(), copies.stream.handle);
  }
  for (StreamCopies& copies : streams_) {
    std::ranges::move(copies.scratch, std::back_inserter(fence.scratch_));
  }
  streams_.clear();
  return fence;
}

void Transfer::wait_for_issued() {
  for (const StreamCopies& copies : streams_) {
    if (copies.is_pending) {
      copies.stream.device->try_to([&] { driver.cuStreamSynchronize(copies.stream.handle); });
    }
  }
}

}  // namespace servecore::cuda
