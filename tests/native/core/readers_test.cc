#include <thread>

#include "fixtures.h"

TEST_EACH_POLICY(keys_and_hits_need_no_lock_and_are_counted_exactly) {
  Store store(256 * kKiB, test_secret(), 0, {}, *test_policy);
  CHECK(Request(store, 0).put(10, {.cost_ns = 5}));
  {
    const LockGuard lock(store.lock());  // a lookup that waited for it would never return
    for (NameId model = 1; model <= 10; ++model) {  // more models than a reader has tallies
      Request absent(store, 1);
      absent.key.stamp = store.stamp({.model = model << 28U, .version = 7, .function = 9});
      for (NameId i = 0; i < model; ++i) CHECK(!absent.get());
    }
    for (int i = 0; i < 1000; ++i) CHECK(Request(store, 0).get());
  }
  const Counters total = store.stats({});
  CHECK(total.hits == 1000 && total.saved_ns == 5000 && total.misses == 55);
  for (NameId model = 1; model <= 10; ++model) CHECK(store.stats(model << 28U).misses == model);
}

TEST(an_entry_that_is_being_read_is_freed_only_afterwards) {
  Store store(256 * kKiB, test_secret());
  Request request(store, 1);
  CHECK(request.put(100 * kKiB));
  Pin reading = request.get();
  CHECK(store.erase(request.key) && !request.get() && !store.share(reading));
  CHECK(!Request(store, 2).put(200 * kKiB));
  for (std::uint64_t number = 3; number < 100; ++number)
    CHECK(Request(store, number).put(9 * kKiB));
  CHECK(Request::is_filled_with(reading, request.filler()));
  check_invariants(store);
  reading = {};
  CHECK(Request(store, 2).put(200 * kKiB));
  check_invariants(store);
}

TEST(a_put_goes_around_a_victim_that_is_being_read) {
  Store store(256 * kKiB, test_secret());
  Request oldest(store, 0);
  CHECK(oldest.put(10 * kKiB));
  const Pin reading = oldest.get();
  for (std::uint64_t number = 1; number < 100; ++number)
    CHECK(Request(store, number).put(10 * kKiB));
  CHECK(!oldest.get() && Request::is_filled_with(reading, oldest.filler()));
  check_invariants(store);
}

TEST(readers_that_died_during_a_hit_cost_a_put_nothing) {
  constexpr std::size_t kBytes = 4096 * kKiB;
  constexpr std::uint32_t kDead = 100;
  for (const std::uint64_t entries_apart : {1, 8}) {  // the oldest entries, or some in every range
    Store store(kBytes, test_secret(), 0, {.fd = MemoryFile(kBytes).fd});
    for (std::uint64_t number = 0; store.stats({}).evictions == 0; ++number) {
      CHECK(Request(store, number).put(4 * kKiB));
    }
    // No process has these readers' bytes.
    for (std::uint32_t dead = 1; dead <= kDead; ++dead) {
      const Request request(store, dead * entries_apart);
      Hazards& hazards = store.state().readers().activate(dead).hazards();
      CHECK(store.state().index().find(request.key.digest, hazards) != kNone);
    }
    const std::uint64_t room = entries_apart == 1 ? 1 : 200;
    CHECK(Request(store, 5000).put(room * 4 * kKiB));
    CHECK(store.stats({}).evictions <= 2 + room);
    check_invariants(store);
  }
}

TEST(nested_lookups_keep_one_threads_order) {
  Store store(1024 * kKiB, test_secret());
  for (std::uint64_t number = 0; number < 5; ++number) CHECK(Request(store, number).put(1));
  {
    Pin outer = Request(store, 3).get();
    const Pin inner = Request(store, 1).get();
    outer = {};
    CHECK(Request(store, 4).get() && Request(store, 0).get());
  }
  for (const std::uint64_t number : {2, 3, 1, 4, 0}) {
    CHECK(store.evict(1) == 1 && !Request(store, number).get());
  }
}

TEST(a_chained_entry_always_hits_while_its_neighbours_come_and_go) {
  Request::share_a_bucket = true;
  Store store(1024 * kKiB, test_secret());
  for (std::uint64_t number = 0; number < 14; ++number) CHECK(Request(store, number).put(100));
  std::atomic<int> writers = 2;
  std::vector<std::jthread> threads;
  for (const std::uint64_t first : {100, 200}) {
    threads.emplace_back([&, first] {
      for (std::uint64_t step = 0; step < 20'000; ++step) {
        CHECK(Request(store, first + (step % 7)).put(step % 500));
        store.erase(Request(store, first + (step * 3 % 7)).key);
      }
      --writers;
    });
    threads.emplace_back([&, first] {
      for (std::uint64_t step = 0; writers > 0; ++step) {
        CHECK(Request(store, 11 + (step % 3)).get());
        Request(store, first + (step % 7)).get();
      }
    });
  }
  threads.clear();
  check_invariants(store);
}

TEST_EACH_POLICY(large_puts_succeed_among_readers_and_small_writers) {
  Store store(4096 * kKiB, test_secret(), 0, {}, *test_policy);
  std::atomic<std::uint64_t> written = 0;
  std::jthread writer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) Request(store, 1000 + written++).put(10);
  });
  std::jthread reader([&](const std::stop_token& stop) {
    for (std::uint64_t step = 0; !stop.stop_requested(); ++step) {
      Request(store, 1000 + (step * 7919 % (written + 1))).get();
    }
  });
  int stored = 0;
  for (std::uint64_t number = 0; number < 4; ++number) {
    for (const std::uint64_t from = written; written < from + 16'000;) std::this_thread::yield();
    stored += Request(store, number).put(1024 * kKiB) ? 1 : 0;
  }
  writer = {};
  reader = {};
  CHECK(stored == 4);
  check_invariants(store);
}
