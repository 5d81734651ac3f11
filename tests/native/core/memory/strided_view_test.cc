#include <random>

#include "core/memory/strided_view.h"
#include "fixtures.h"

TEST(strided_views_copy_and_hash_in_logical_order) {
  std::mt19937 random(3);
  std::vector<std::byte> memory(1 << 20);
  for (std::byte& byte : memory) byte = std::byte(random());
  const std::byte* middle = memory.data() + (memory.size() / 2);
  const Secret secret = test_secret();

  int strided = 0;
  for (int round = 0; round < 200; ++round) {
    const std::int64_t item = std::array{1, 2, 3, 4, 8, 16, 5000}[random() % 7];
    std::array<std::int64_t, 3> shape{};
    std::array<std::int64_t, 3> strides{};
    for (int axis = 0; axis < 3; ++axis) {
      shape[axis] = random() % (item > 16 ? 3 : 16);
      strides[axis] = static_cast<std::int64_t>(random() % 2001) - 1000;
    }
    if (random() % 2 == 0) strides[2] = item;

    std::vector<std::byte> expected;
    for (std::int64_t i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
      const std::byte* element = middle + (i / (shape[1] * shape[2]) * strides[0]) +
                                 (i / shape[2] % shape[1] * strides[1]) +
                                 (i % shape[2] * strides[2]);
      expected.insert(expected.end(), element, element + item);
    }
    const StridedView view(middle, item, shape, strides);
    std::vector<std::byte> copied(view.size());
    view.copy_to(copied.data());
    CHECK(copied == expected);
    const Digest digest = digest_paths().back().whole(copied.data(), copied.size(), secret.data());
    for (const DigestPath& path : digest_paths()) CHECK(view.digest(path, secret) == digest);
    strided += view.contiguous() ? 0 : 1;
  }
  CHECK(strided > 100);
}
