#include <random>

#include "fixtures.h"

namespace {

// No memory is allocated for the arena. The store only assigns offsets in it.
constexpr std::size_t kArenaBytes = 1024 * kKiB;

bool put_in_arena(Store& store, const Request& request, std::size_t size) {
  Store::Reservation reservation = store.reserve(request.key, 1, 0, {.arena_size = size});
  if (!reservation.pin) return reservation.held;
  reservation.pin.head()[0] = request.filler();
  CHECK(store.arena_block_of(reservation.pin).size >= size);
  return store.publish(request.key, std::move(reservation.pin), {});
}

}  // namespace

TEST_EACH_POLICY(arena_blocks_never_overlap_and_stay_put_while_pinned) {
  Store store(256 * kKiB, test_secret(), kArenaBytes, {}, *test_policy);
  std::mt19937 random(6);
  std::vector<std::pair<Pin, std::size_t>> readers(6);
  std::size_t blocks_checked = 0;
  for (int step = 0; step < 3000; ++step) {
    Request request(store, random() % 60);
    // Otherwise every key soon has a small entry, and no later put needs room.
    if (random() % 2 == 0) store.erase(request.key);
    const Counters before = store.stats({});
    if (!put_in_arena(store, request, random() % (256U << (random() % 14)))) {
      CHECK(store.stats({}).entries == before.entries);
    }
    auto& [pin, offset] = readers[random() % readers.size()];
    CHECK(!pin || store.arena_block_of(pin).offset == offset);
    if ((pin = request.get(true))) offset = store.arena_block_of(pin).offset;
    if (step % 20 != 0) continue;

    std::map<std::size_t, std::size_t> blocks;
    for (std::uint64_t number = 0; number < 60; ++number) {
      const Pin held = Request(store, number).get();
      const ArenaBlock block = held ? store.arena_block_of(held) : ArenaBlock{};
      if (block.size > 0) CHECK(blocks.emplace(block.offset, block.size).second);
    }
    std::size_t end = 0;
    for (const auto& [start, size] : blocks) CHECK(std::exchange(end, start + size) <= start);
    CHECK(end <= kArenaBytes);
    blocks_checked += blocks.size();
  }
  CHECK(store.stats({}).evictions > 100 && store.stats({}).rejected > 100);
  CHECK(blocks_checked > 100 && store.stats({}).hits > 100);
  readers.clear();
  CHECK(put_in_arena(store, Request(store, 100), kArenaBytes));
  CHECK(store.stats({}).used_bytes == kArenaBytes && store.capacity() == kArenaBytes);
}
