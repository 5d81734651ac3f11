#include "cuda/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace servecore::cuda {
namespace {

constexpr std::size_t kMaxSeparateCopies = 4;
constexpr std::uint64_t kBytesPerBlock = std::uint64_t{256} << 10U;
constexpr unsigned kEventDisableTiming = 2;

// Runs `work` with the device current, and never throws, for use in destructors. If the context
// cannot be made current, none of our work can still be running in it.
template <class Work>
void try_on(const Device& device, Work work) noexcept {
  try {
    const Device::Current current(device);
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Fence::~Fence() {
  wait();
  for (const auto& [device, event] : events_) {
    try_on(*device, [event = event] { driver.cuEventDestroy(event); });
  }
}

void Fence::wait() const {
  for (const auto& [device, event] : events_) {
    try_on(*device, [event = event] { driver.cuEventSynchronize(event); });
  }
}

bool Fence::passed() const {
  bool passed = true;
  for (const auto& [device, event] : events_) {
    try_on(*device, [&, event = event] { passed &= driver.cuEventQuery(event) != kNotReady; });
  }
  return passed;
}

void Transfer::add(const Stream& stream, std::byte* to, Bytes from, Location location) {
  if (from.empty()) return;
  auto copies = std::ranges::find(streams_, stream, &StreamCopies::stream);
  if (copies == streams_.end()) copies = streams_.insert(copies, {.stream = stream, .pieces = {}});
  copies->pieces.push_back({.to = to, .from = from.data(), .size = from.size()});
  copies->kernel_can_reach &= location == kMappedHost || location == stream.device->ordinal();
}

void Transfer::wait_for(const Stream& source) {
  if (std::ranges::find(awaited_, source) == awaited_.end()) awaited_.push_back(source);
}

void Transfer::issue(StreamCopies& copies) {
  const std::vector<Piece> pieces = std::exchange(copies.pieces, {});
  const bool by_kernel =
      std::exchange(copies.kernel_can_reach, true) && pieces.size() > kMaxSeparateCopies;
  copies.stream.refuse_capture();
  copies.issued = true;
  if (!by_kernel) {
    for (const Piece& piece : pieces) {
      CUDA_CHECK(cuMemcpyAsync, piece.to, piece.from, piece.size, copies.stream.handle);
    }
    return;
  }
  std::vector<Piece> blocks;
  for (const auto& [to, from, size] : pieces) {
    for (std::uint64_t done = 0; done < size; done += kBytesPerBlock) {
      blocks.push_back({to + done, from + done, std::min(kBytesPerBlock, size - done)});
    }
  }
  const Bytes table = std::as_bytes(std::span(blocks));
  std::byte* mapped = scratch_.emplace_back(copies.stream.device->scratch(table.size())).get();
  std::memcpy(mapped, table.data(), table.size());
  std::array<void*, 1> arguments{static_cast<void*>(&mapped)};
  copies.stream.device->launch(Device::Kernel::kCopyPieces, blocks.size(), copies.stream.handle,
                               arguments.data());
}

void Transfer::launch() {
  for (const Stream& source : std::exchange(awaited_, {})) {
    const Device::Current current(*source.device);
    source.refuse_capture();
    CUDA_CHECK(cuStreamSynchronize, source.handle);
  }
  for (StreamCopies& copies : streams_) {
    if (copies.pieces.empty()) continue;
    const Device::Current current(*copies.stream.device);
    issue(copies);
    if (copies.stream.synchronous) CUDA_CHECK(cuStreamSynchronize, copies.stream.handle);
  }
}

void Transfer::wait() {
  launch();
  for (const StreamCopies& copies : streams_) {
    const Device::Current current(*copies.stream.device);
    CUDA_CHECK(cuStreamSynchronize, copies.stream.handle);
  }
  streams_.clear();
  scratch_.clear();
}

Fence Transfer::fence() {
  launch();
  Fence fence;
  for (const StreamCopies& copies : streams_) {
    const Device::Current current(*copies.stream.device);
    Handle event = nullptr;
    CUDA_CHECK(cuEventCreate, &event, kEventDisableTiming);
    fence.events_.emplace_back(copies.stream.device, event);
    CUDA_CHECK(cuEventRecord, event, copies.stream.handle);
  }
  fence.scratch_ = std::exchange(scratch_, {});
  streams_.clear();
  return fence;
}

void Transfer::wait_for_issued() {
  for (const StreamCopies& copies : streams_) {
    if (copies.issued) {
      try_on(*copies.stream.device, [&] { driver.cuStreamSynchronize(copies.stream.handle); });
    }
  }
}

}  // namespace servecore::cuda
