#include "cuda/device_digest.h"

#include <algorithm>
#include <array>

namespace servecore::cuda {

std::vector<Digest> digest_rows(const Stream& stream, const std::byte* data,
                                std::uint64_t row_bytes, std::uint64_t rows, const Secret& secret) {
  if (rows == 0) return {};
  constexpr std::size_t kLeavesPerBlock = 8;
  const std::size_t leaves = std::max<std::size_t>(1, row_bytes / kLeafBytes);
  const std::size_t row_digests = leaves * sizeof(Digest);

  const Device::Current current(*stream.device);
  stream.refuse_capture();
  Scratch scratch = stream.device->scratch(rows * row_digests);
  std::byte* leaf_digests = scratch.get();
  alignas(8) Secret by_value = secret;
  std::array<void*, 5> arguments{static_cast<void*>(&data), &row_bytes, &rows, &by_value,
                                 static_cast<void*>(&leaf_digests)};
  stream.device->launch(Device::Kernel::kHashLeaves,
                        ((rows * leaves) + kLeavesPerBlock - 1) / kLeavesPerBlock, stream.handle,
                        arguments.data());
  if (const Result waited = driver.cuStreamSynchronize(stream.handle); waited != kSuccess) {
    // Unless a second wait succeeds, the kernel might still write to the scratch, so leak it.
    if (driver.cuStreamSynchronize(stream.handle) != kSuccess) std::ignore = scratch.release();
    check(waited, "cuStreamSynchronize");
  }

  std::vector<Digest> digests(rows);
  for (std::size_t row = 0; row < rows; ++row) {
    digests[row] = digest_paths().front().whole(leaf_digests + (row * row_digests), row_digests,
                                                secret.data());
  }
  return digests;
}

}  // namespace servecore::cuda
