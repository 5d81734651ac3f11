#include <sys/mman.h>

#include <random>

#include "fixtures.h"

namespace {

// Allocates and releases at random in a heap of `total` granules that starts at granule 1.
void allocate_at_random(Base base, std::uint32_t total) {
  FreeLists lists{};
  Allocator heap(lists, base, total + 1);
  heap.format(1);
  std::mt19937 random(1);
  std::map<Ref, std::uint32_t> live;
  int refusals = 0;
  for (int step = 0; step < 6000; ++step) {
    if (live.empty() || random() % 5 < 3) {
      const std::uint32_t size = 1 + (random() % (1 + (total >> (3 + (random() % 12)))));
      if (const Ref block = heap.find_hole(size); block != kNone) {
        CHECK(live.emplace(heap.take(block, size), size).second);
      } else {
        const Ref hole = heap.largest_hole();
        CHECK(hole == kNone || heap.size_of(hole) <= size + (size / 32));
        ++refusals;
      }
    } else {
      const auto victim = std::next(live.begin(), random() % live.size());
      CHECK(heap.size_of(heap.release(victim->first)) >= victim->second);
      live.erase(victim);
    }
    if (step % 50 != 0) continue;
    CHECK(check_heap(heap, lists, base, 1, total).size() == live.size());
    for (const auto& [block, size] : live) CHECK(heap.size_of(block) == size);
  }
  CHECK(refusals > 0);
  for (const auto& [block, size] : live) heap.release(block);
  CHECK(heap.find_hole(total) == 1);
}

}  // namespace

TEST(allocator_keeps_its_invariants_under_random_use) {
  constexpr std::uint32_t kTotal = 50'000;
  const Region region((kTotal + 1) * kGranule);
  allocate_at_random(region.base(), kTotal);
}

// The heap is 256 GiB of address space. Only the pages that hold a tag become resident.
TEST(allocator_manages_the_largest_heap) {
  constexpr std::size_t kBytes = StoreState::kMaxBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) SKIP("this system does not map 256 GiB of address space");
  madvise(memory, kBytes, MADV_NOHUGEPAGE);
  allocate_at_random(Base(static_cast<std::byte*>(memory)), UINT32_MAX - 1);
  munmap(memory, kBytes);
}
