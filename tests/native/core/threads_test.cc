#include <sys/wait.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "fixtures.h"

namespace {

void use_at_random(Store& store, std::mt19937& random, Pin& view) {
  const std::uint64_t number = random() % 200;
  Request request(store, number);
  const unsigned action = random() % 200;
  if (action < 90) {
    request.put(random() % (64U << (random() % 10)));
  } else if (action < 180) {
    request.get();
  } else if (action < 190) {
    view = request.get(true);
  } else if (action < 195) {
    store.erase(request.key);
  } else if (action < 198) {
    store.evict(2);
  } else if (action < 199) {
    store.invalidate(Request::model_of(number));
    store.sweep(Request::model_of(number));
  } else {
    store.invalidate(std::nullopt);
    store.sweep(std::nullopt);
  }
}

}  // namespace

TEST_EACH_POLICY(threads_never_see_a_torn_or_foreign_answer) {
  Store store(256 * kKiB, test_secret(), 0, {}, *test_policy);
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&store, seed] {
      std::mt19937 random(seed);
      Pin view;
      for (int step = 0; step < 10'000; ++step) use_at_random(store, random, view);
    });
  }
  threads.clear();
  check_invariants(store);
  CHECK(store.stats({}).hits > 1000 && store.state().header().held_blocks == 0);
}

TEST(a_forked_child_keeps_views_and_drops_other_threads_pins) {
  Store store(256 * kKiB, test_secret());
  Request request(store, 1);
  CHECK(request.put(1000));
  const Pin view = request.get(true);
  CHECK(Request(store, 4).put(100 * kKiB));
  Store::Reservation orphan;
  Pin reading;
  std::jthread([&] {
    reading = Request(store, 4).get();
    orphan = store.reserve(Request(store, 2).key, 1, 100 * kKiB);
  }).join();
  CHECK(orphan.pin && reading && !Request(store, 3).put(200 * kKiB));

  const pid_t child = fork();
  if (child == 0) {
    store.invalidate(std::nullopt);
    store.sweep(std::nullopt);
    CHECK(Request(store, 3).put(200 * kKiB) && Request::is_filled_with(view, request.filler()));
    check_invariants(store);
    _exit(0);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK(request.get());
}
