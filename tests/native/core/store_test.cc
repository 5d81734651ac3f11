#include <list>
#include <random>

#include "fixtures.h"

namespace {

constexpr std::uint64_t kHourNs = 3600'000'000'000;

}  // namespace

TEST(equal_entries_leave_in_exact_lru_order) {
  Store store(256 * kKiB, test_secret());
  std::list<std::uint64_t> recency;
  std::mt19937 random(4);
  std::size_t reservation = 0;
  for (int step = 0; step < 20'000; ++step) {
    const std::uint64_t number = random() % 3000;
    Request request(store, number);
    CHECK(static_cast<bool>(request.get()) == (recency.remove(number) == 1));
    CHECK(request.put(0));
    recency.push_front(number);
    if (reservation == 0 && store.stats({}).evictions > 0) reservation = recency.size() - 1;
    if (reservation > 0 && recency.size() > reservation) recency.pop_back();
  }
  CHECK(reservation > 1000 && store.stats({}).entries == reservation);
  check_invariants(store);
}

TEST_EACH_POLICY(random_operations_keep_the_invariants_and_the_pinned_bytes) {
  Store store(512 * kKiB, test_secret(), 0, {}, *test_policy);
  std::mt19937 random(5);
  std::vector<std::pair<Pin, std::byte>> views(12);
  for (int step = 0; step < 20'000; ++step) {
    const std::uint64_t number = random() % 300;
    Request request(store, number);
    const unsigned action = random() % 1000;
    if (action < 500) {
      const Counters before = store.stats({});
      const bool held =
          request.put(random() % (64U << (random() % 14)), {.ttl_ns = random() % 3 * kHourNs});
      CHECK(held == static_cast<bool>(request.get()));
      const Counters after = store.stats({});
      CHECK(held || (after.entries == before.entries && after.used_bytes == before.used_bytes));
    } else if (action < 900) {
      auto& [pin, filler] = views[random() % views.size()];
      CHECK(!pin || Request::is_filled_with(pin, filler));
      pin = request.get(true);
      filler = request.filler();
    } else if (action < 970) {
      const bool held = static_cast<bool>(request.get());
      CHECK(store.erase(request.key) == held && !request.get());
    } else if (action < 990) {
      const std::uint64_t entries = store.stats({}).entries;
      CHECK(store.evict(3) == std::min<std::uint64_t>(entries, 3));
    } else {
      store.invalidate(Request::model_of(number));
      store.sweep(Request::model_of(number));
      CHECK(store.stats(Request::model_of(number)).entries == 0 && !request.put(1));
    }
    if (step % 100 == 0) check_invariants(store);
  }
  const Counters counters = store.stats({});
  CHECK(counters.evictions > 100 && counters.rejected > 100 && counters.hits > 100);
  store.invalidate(std::nullopt);
  store.sweep(std::nullopt);
  views.clear();
  CHECK(store.stats({}).used_bytes == 0);
}

TEST_EACH_POLICY(a_put_fits_exactly_when_pins_leave_a_wide_enough_gap) {
  Store store(1024 * kKiB, test_secret(), 0, {}, *test_policy);
  std::vector<Pin> pinned;
  for (std::uint64_t number = 0; number < 200; ++number) {
    Request request(store, number);
    CHECK(request.put((4 * kKiB) - 192));  // 4 KiB with its entry, request and head
    if (number % 10 == 0 && number != 100) pinned.push_back(request.get(true));
  }
  Request tail(store, 200);
  CHECK(tail.put((store.state().heap().free_granules() * kGranule) - 192));
  pinned.push_back(tail.get(true));

  const std::size_t gap = (19 * 4 * kKiB) - 192;  // entries 91 to 109
  CHECK(!Request(store, 201).put(gap + 1) && store.stats({}).evictions == 0);
  CHECK(Request(store, 201).put(gap));
  check_invariants(store);
}

TEST(a_reservation_made_before_an_invalidation_is_not_published) {
  Store store(64 * kKiB, test_secret());
  const Request request(store, 1);
  Store::Reservation reservation = store.reserve(request.key, 1, 100);
  store.invalidate(request.key.stamp.scope.version);
  store.sweep(request.key.stamp.scope.model);
  CHECK(reservation.pin && !store.publish(request.key, std::move(reservation.pin), {}));
  CHECK(store.stats({}).used_bytes == 0 && store.stats({}).rejected == 1);
}

TEST(the_first_of_two_racing_puts_stays) {
  Store store(64 * kKiB, test_secret());
  Request request(store, 1);
  Store::Reservation slow = store.reserve(request.key, 1, 100);
  CHECK(request.put(7) && store.publish(request.key, std::move(slow.pin), {}));
  CHECK(request.get().body().size() == 7);
  check_invariants(store);
}

TEST(requests_that_share_a_digest_do_not_share_an_answer) {
  Store store(64 * kKiB, test_secret());
  Request first(store, 3);
  Request second(store, 6);
  second.key.digest = first.key.digest;
  CHECK(first.put(10) && !second.get() && !store.erase(second.key));
  CHECK(second.put(10) && second.get() && !first.get());
  CHECK(store.stats({}).hits == 1 && store.stats({}).misses == 2);
  check_invariants(store);
}

TEST(views_cannot_use_up_the_pins_that_puts_need) {
  Store store(64 * kKiB, test_secret());
  Request request(store, 1);
  CHECK(request.put(10));
  std::vector<Pin> views;
  while (request.get(true).lent()) views.push_back(request.get(true));
  CHECK(views.size() == 64 && request.get() && Request(store, 2).put(10));

  // More lookups at once than there are readers are pinned under the lock.
  std::vector<Pin> pins;
  while (Pin pin = request.get()) pins.push_back(std::move(pin));
  CHECK(pins.size() == 64 + store.state().readers().capacity() && !Request(store, 3).put(10));
  pins.clear();
  check_invariants(store);
}

TEST_EACH_POLICY(expired_entries_go_before_live_ones) {
  Store store(1024 * kKiB, test_secret(), 0, {}, *test_policy);
  std::mt19937 random(7);
  for (std::uint64_t number = 0; number < 100; ++number) {
    CHECK(Request(store, number).put(kKiB, {.ttl_ns = number % 4 * kHourNs}));
  }
  for (std::uint64_t number = 100; number < 5000; ++number) {
    CHECK(Request(store, number).put(random() % (16 * kKiB), {.ttl_ns = 1}));
  }
  CHECK(store.stats({}).evictions == 0 && store.stats({}).expirations > 4000);
  for (std::uint64_t number = 0; number < 100; ++number) CHECK(Request(store, number).get());
  check_invariants(store);
}

TEST(ttls_in_one_class_differ_by_less_than_half) {
  std::uint64_t least = 2U << 20U;
  for (std::uint64_t ttl = least; ttl < std::uint64_t{1} << 53U; ttl += ttl / 64) {
    if (ExpiryLists::class_of(ttl) != ExpiryLists::class_of(least)) least = ttl;
    CHECK(ttl < least + (least / 2));
  }
  CHECK(ExpiryLists::class_of(1) == 0 && ExpiryLists::class_of(UINT64_MAX) == 63);
}

TEST(a_put_that_takes_many_steps_evicts_only_its_range) {
  for (const std::size_t arena_bytes : {0UL, 4096 * kKiB}) {
    Store store(4096 * kKiB, test_secret(), arena_bytes);
    const std::size_t in_arena = arena_bytes == 0 ? 0 : 1;
    const auto put = [&](std::uint64_t number, std::size_t size) {
      const Request request(store, number);
      Pin pin = store.reserve(request.key, 0, size * (1 - in_arena), {size * in_arena}).pin;
      return pin && store.publish(request.key, std::move(pin), {});
    };
    std::uint64_t number = 0;
    while (store.stats({}).evictions == 0) CHECK(put(number++, 300));
    const Pin view = store.find(Request(store, 1000).key, {.lend = true});
    CHECK(view.lent() && put(number, 2048 * kKiB));
    const std::uint64_t evicted = store.stats({}).evictions;
    CHECK(evicted > 4 * kStepsPerLock && evicted < number * 6 / 10);
    CHECK(store.state().header().held_blocks == 1);
    if (arena_bytes == 0) check_invariants(store);
  }
}

TEST(a_sweep_of_a_name_with_no_entries_visits_none) {
  Store store(4096 * kKiB, test_secret());
  for (std::uint64_t number = 0; number < 30; ++number) CHECK(Request(store, number).put(1));
  const Request first(store, 0);
  store.invalidate(first.key.stamp.scope.model);  // a sweep that visited these would remove them
  constexpr NameId kUnused = 0xF0000000;
  store.invalidate(kUnused);
  store.sweep(kUnused);
  CHECK(store.stats({}).entries == 30);
  store.sweep(first.key.stamp.scope.model);
  CHECK(store.stats({}).entries == 20);
}
