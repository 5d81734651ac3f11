// CPU versions of what each kernel is specified to do. The kernels' own code is not run.
//
// As in CUDA, a launch copies its arguments at once, and reads what they point to only when it
// runs.
#pragma once

#include <algorithm>

#include "state.h"
#include "xxh3.h"

template <class T>
T argument(void** arguments, int index) {
  T value;
  std::memcpy(&value, arguments[index], sizeof(T));
  return value;
}

inline std::function<void()> hash_leaves(int device, std::size_t blocks, void** arguments) {
  constexpr std::size_t kLeaf = 16384;
  const auto data = argument<Address>(arguments, 0);
  const auto row_bytes = argument<std::size_t>(arguments, 1);
  const auto rows = argument<std::size_t>(arguments, 2);
  const auto secret = argument<std::array<unsigned char, 192>>(arguments, 3);
  const auto digests = argument<Address>(arguments, 4);
  const std::size_t per_row = std::max<std::size_t>(1, row_bytes / kLeaf);
  require(row_bytes > 1024, kInvalidValue, "hashes rows of 1 KiB or less");
  require(blocks == (rows * per_row + 7) / 8, kInvalidValue, "needs one warp for each leaf");
  require(digests % 8 == 0, kInvalidValue, "has misaligned digests");
  return [=] {
    const auto* in =
        static_cast<unsigned char*>(state.memory.for_kernel(device, data, rows * row_bytes));
    auto* out = static_cast<std::array<std::uint64_t, 2>*>(
        state.memory.for_kernel(device, digests, rows * per_row * 16));
    for (std::size_t leaf = 0; leaf < rows * per_row; ++leaf) {
      const std::size_t offset = leaf % per_row * kLeaf;
      const std::size_t size = leaf % per_row == per_row - 1 ? row_bytes - offset : kLeaf;
      out[leaf] = xxh3_128(in + (leaf / per_row * row_bytes) + offset, size, secret.data());
    }
  };
}

inline std::function<void()> copy_pieces(int device, std::size_t blocks, void** arguments) {
  struct Piece {
    Address to, from;
    std::size_t size;
  };
  const auto list = argument<Address>(arguments, 0);
  require(list % 8 == 0, kInvalidValue, "has misaligned pieces");
  return [=] {
    const auto reach = [&](Address address, std::size_t size) {
      return state.memory.for_kernel(device, address, size);
    };
    const auto* pieces = static_cast<Piece*>(reach(list, blocks * sizeof(Piece)));
    // CUDA runs blocks in any order. Run them backwards, which a caller is least likely to rely on.
    for (std::size_t block = blocks; block-- > 0;) {
      const auto [to, from, size] = pieces[block];
      require(size <= 256U << 10U, kInvalidValue, "has a piece of over 256 KiB");
      if (size != 0) std::memcpy(reach(to, size), reach(from, size), size);
    }
  };
}

struct Kernel {
  const char* name;
  std::function<void()> (*bind)(int device, std::size_t blocks, void** arguments);
};

inline constexpr std::array<Kernel, 2> kKernels{
    {{"hash_leaves", hash_leaves}, {"copy_pieces", copy_pieces}}};
