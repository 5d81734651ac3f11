#include "cuda/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace servecore::cuda {
namespace {

constexpr std::size_t kMostSeparateCopies = 4;
constexpr std::uint64_t kBytesPerBlock = std::uint64_t{256} << 10U;
constexpr unsigned kEventDisableTiming = 2;

// For destructors. If the context cannot be entered, no work of ours can still be running in it.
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

void Transfer::add(const Stream& stream, std::byte* to, Bytes from, Place place) {
  if (from.empty()) return;
  auto lane = std::ranges::find(lanes_, stream, &Lane::stream);
  if (lane == lanes_.end()) lane = lanes_.insert(lane, {.stream = stream, .pieces = {}});
  lane->pieces.push_back({.to = to, .from = from.data(), .size = from.size()});
  lane->kernel_can_reach &= place == kMappedHost || place == stream.device->ordinal();
}

void Transfer::follow(const Stream& source) {
  if (std::ranges::find(followed_, source) == followed_.end()) followed_.push_back(source);
}

void Transfer::issue(Lane& lane) {
  const std::vector<Piece> pieces = std::exchange(lane.pieces, {});
  const bool by_kernel =
      std::exchange(lane.kernel_can_reach, true) && pieces.size() > kMostSeparateCopies;
  lane.stream.refuse_capture();
  lane.issued = true;
  if (!by_kernel) {
    for (const Piece& piece : pieces) {
      CUDA_CHECK(cuMemcpyAsync, piece.to, piece.from, piece.size, lane.stream.handle);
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
  std::byte* mapped = scratch_.emplace_back(lane.stream.device->scratch(table.size())).get();
  std::memcpy(mapped, table.data(), table.size());
  std::array<void*, 1> arguments{static_cast<void*>(&mapped)};
  lane.stream.device->launch(Device::Kernel::kCopyPieces, blocks.size(), lane.stream.handle,
                             arguments.data());
}

void Transfer::launch() {
  for (const Stream& source : std::exchange(followed_, {})) {
    const Device::Current current(*source.device);
    source.refuse_capture();
    CUDA_CHECK(cuStreamSynchronize, source.handle);
  }
  for (Lane& lane : lanes_) {
    if (lane.pieces.empty()) continue;
    const Device::Current current(*lane.stream.device);
    issue(lane);
    if (lane.stream.synchronous) CUDA_CHECK(cuStreamSynchronize, lane.stream.handle);
  }
}

void Transfer::wait() {
  launch();
  for (const Lane& lane : lanes_) {
    const Device::Current current(*lane.stream.device);
    CUDA_CHECK(cuStreamSynchronize, lane.stream.handle);
  }
  lanes_.clear();
  scratch_.clear();
}

Fence Transfer::fence() {
  launch();
  Fence fence;
  for (const Lane& lane : lanes_) {
    const Device::Current current(*lane.stream.device);
    Handle event = nullptr;
    CUDA_CHECK(cuEventCreate, &event, kEventDisableTiming);
    fence.events_.emplace_back(lane.stream.device, event);
    CUDA_CHECK(cuEventRecord, event, lane.stream.handle);
  }
  fence.scratch_ = std::exchange(scratch_, {});
  lanes_.clear();
  return fence;
}

void Transfer::abandon() {
  for (const Lane& lane : lanes_) {
    if (lane.issued) {
      try_on(*lane.stream.device, [&] { driver.cuStreamSynchronize(lane.stream.handle); });
    }
  }
}

}  // namespace servecore::cuda
