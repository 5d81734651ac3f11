#include "core/recording.h"

#include <thread>

#include "fixtures.h"

TEST(a_recording_counts_every_request_while_threads_make_them) {
  constexpr std::uint64_t kEach = 20'000;
  Store store(4096 * kKiB, test_secret());
  Recording recording(store);
  std::atomic<int> running = 2;
  const auto insert = [&](std::uint64_t first) {
    for (std::uint64_t n = 0; n < kEach; ++n) CHECK(Request(store, first + n).put(100));
    --running;
  };
  const std::jthread one(insert, 0);
  const std::jthread other(insert, kEach);
  std::set<std::uint64_t> keys;
  for (bool is_last = false; !is_last;) {
    is_last = running == 0;
    for (const TraceRecord& record : recording.take(0).records) {
      CHECK(record.granules == 5 && keys.insert(record.key).second);
    }
  }
  const TraceRing::Totals totals = recording.take(0).totals;
  CHECK(totals.requests == keys.size() && totals.requests + totals.lost == 2 * kEach);
  recording.close();
  CHECK(store.state().header().trace == kNone);
  check_invariants(store);
}

TEST(a_full_ring_counts_what_it_loses) {
  Store store(256 * kKiB, test_secret());
  Recording recording(store);
  CHECK(Request(store, 1).put(100));
  for (int hit = 0; hit < 1999; ++hit) CHECK(Request(store, 1).get());
  const auto [records, totals] = recording.take(0);
  CHECK(records.size() > 400 && totals.requests == records.size());
  CHECK(totals.lost == 2000 - records.size());
}
