// Kills processes at random moments while they share a store with each other. SERVECORE_KILLS sets
// the number of kills in each test.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <deque>
#include <random>

#include "fixtures.h"

namespace {

constexpr std::size_t kStoreBytes = 128 * kKiB;
constexpr std::uint64_t kKept = 14;  // no victim removes these requests' entries by name
constexpr std::uint64_t kChanged = 16;
constexpr int kVictimsAtOnce = 2;
constexpr NameId kChangedVersion = 8;

// A timer can interrupt any instruction, and needs no other process to be running.
void die_in(long nanoseconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  const itimerspec when{.it_interval = {}, .it_value = {.tv_sec = 0, .tv_nsec = nanoseconds}};
  timer_t timer{};
  CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
  CHECK(timer_settime(timer, 0, &when, nullptr) == 0);
}

[[noreturn]] void work(Store& store, std::uint64_t seed, bool evicting) {
  std::mt19937_64 random(seed);
  Pin view;
  die_in(1 + static_cast<long>(random() % 1'000'000));
  while (true) {
    CHECK(Request(store, random() % kKept).get() || evicting);
    Request request(store, kKept + (random() % kChanged), kChangedVersion);
    const std::uint64_t choice = random() % 100;
    if (choice < 50) {
      request.put(random() % (evicting ? 20 * kKiB : 500), {.ttl_ns = random() % 2 * 100'000});
    } else if (choice < 70) {
      request.get();
    } else if (choice < 80) {
      view = request.get(true);
    } else if (choice < 97) {
      store.erase(request.key);
    } else if (choice < 99) {
      store.evict(evicting ? 2 : 0);
    } else {
      store.invalidate(kChangedVersion);
      store.sweep(kChangedVersion);
    }
  }
}

void kill_at_random(bool evicting) {
  const char* setting = std::getenv("SERVECORE_KILLS");
  const std::uint64_t kills = setting == nullptr ? 1000 : std::stoull(setting);
  const MemoryFile file(kStoreBytes);
  Store store(kStoreBytes, test_secret(), 0, {.fd = file.fd}, *test_policy);
  Request::share_a_bucket = true;
  for (std::uint64_t number = 0; number < kKept; ++number) CHECK(Request(store, number).put(100));
  const std::byte filler = Request(store, 0).filler();
  Pin view = Request(store, 0).get(true);

  std::uint64_t left_locked = 0;
  for (std::uint64_t killed = 0; killed < kills; killed += kVictimsAtOnce) {
    alarm(600);  // a hang fails the test
    for (int victim = 0; victim < kVictimsAtOnce; ++victim) {
      if (fork() == 0) work(store, killed + victim, evicting);
    }
    for (int victim = 0, status = 0; victim < kVictimsAtOnce; ++victim) {
      CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    }
    left_locked += store.is_locked() ? 1 : 0;
    for (std::uint64_t number = 0; number < kKept; ++number) {
      CHECK(Request(store, number).get() || evicting);
    }
    const RequiredLockGuard lock(store.lock());
    check_invariants(store);
    CHECK(Request::is_filled_with(view, filler));
  }
  std::printf("  %lu kills, of which at least %lu left the lock held\n", kills, left_locked);
  CHECK(left_locked > 0 && (store.stats({}).evictions > 0) == evicting);

  view = {};
  store.evict(SIZE_MAX);
  CHECK(store.stats({}).used_bytes == 0 && store.state().header().pins.used == 0);
}

}  // namespace

TEST_EACH_POLICY(random_kills_lose_no_entry_that_was_not_being_changed) { kill_at_random(false); }

TEST_EACH_POLICY(random_kills_during_evictions_harm_no_answer_and_leak_no_memory) {
  kill_at_random(true);
}
