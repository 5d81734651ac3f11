// Checks that a shared store survives a SIGSTOP or a SIGKILL at every instruction of every change
// to it. An entry that the finished change keeps must hit throughout, both before and after
// recovery.
//
// A child process is single-stepped through the change. After each instruction that alters the
// segment, the surviving process is checked on a copy of the segment. A kill after any other
// instruction would leave the same bytes. A real kill means running the change again from its
// start, so only a sample of the instructions get a real kill as well.
#include <sched.h>

#include <functional>

#include "core/recording.h"
#include "kills/shared_store_fixture.h"
#include "kills/stepped_process.h"

namespace {

struct Change {
  std::function<void(Store&)> run;  // runs in the child; calls SteppedProcess::trace
  std::function<void(SharedStoreFixture&, bool finished)> check = [](SharedStoreFixture&, bool) {};
  std::size_t real_kills = 10;
  std::size_t least_kept = 5;  // entries that still hit afterwards
};

// A step is several times faster when both processes are on one core.
void stay_on_this_core() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(sched_getcpu(), &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

SteppedProcess start(const SharedStoreFixture& fixture, const Change& change) {
  return SteppedProcess([&] {
    Store store = fixture.attach();
    change.run(store);
  });
}

// Returns the entries that hit both before and after recovery.
SharedStoreFixture::Hits check(SharedStoreFixture& fixture, const Change& change, bool finished) {
  alarm(600);  // a hang fails the test
  SharedStoreFixture::Hits hits = fixture.hits();
  fixture.recover();
  hits &= fixture.hits();
  change.check(fixture, finished);
  fixture.check_survivor();
  return hits;
}

// Checks a copy of the segment after each instruction that alters it. Returns how many instructions
// the change takes.
std::size_t check_copies(const Change& change) {
  SharedStoreFixture fixture;
  std::size_t steps = 0;
  std::size_t states = 0;
  auto always_hit = SharedStoreFixture::Hits().set();
  {
    SteppedProcess process = start(fixture, change);
    std::vector<std::byte> last(fixture.bytes().size());
    for (; process.step(); ++steps) {
      if (same_bytes(last, fixture.bytes())) continue;
      std::ranges::copy(fixture.bytes(), last.begin());
      SharedStoreFixture copy;
      copy.copy_as_if_killed(fixture);
      always_hit &= check(copy, change, false);
      ++states;
    }
  }
  const SharedStoreFixture::Hits kept = check(fixture, change, true);
  CHECK(always_hit == kept && kept.count() >= change.least_kept);
  std::printf("  %zu instructions, %zu states", steps, states);
  CHECK(states > 1);
  return steps;
}

void kill_at_each_step(const Change& change) {
  if (!SteppedProcess::uses_ptrace && !SteppedProcess::kHasTrapFlag) {
    SKIP("ptrace is refused, and this CPU has no trap flag to single-step with");
  }
  stay_on_this_core();
  const std::size_t steps = check_copies(change);
  const std::size_t kills = std::min(steps, change.real_kills);
  for (std::size_t kill = 1; kill <= kills; ++kill) {
    SharedStoreFixture fixture;
    {
      SteppedProcess process = start(fixture, change);
      for (std::size_t left = kill * steps / (kills + 1); left > 0 && process.step();) --left;
    }
    check(fixture, change, false);
  }
  std::printf(", %zu real kills\n", kills + 1);
}

// Leaves behind the pins of a process slot that nobody holds, as a dead process would: one on a
// listed entry, and one on a reservation.
void leave_a_dead_process(const Store& store) {
  Store other(SharedStoreFixture::size(), test_secret(), 0,
              {.fd = store.region().fd(), .is_new = false});
  Request listed(other, 7);
  Request unlisted(other, 50);
  // The pins are leaked, so they are never released.
  CHECK(*new Pin(listed.get(true)) && *new Pin(other.reserve(unlisted.key, 3, 100).pin));
}

// Keys that were made before and after the kill must agree on whether the invalidation took effect.
Change invalidating(std::optional<NameId> name) {
  return {.run =
              [=](Store& store) {
                store.stats({});
                SteppedProcess::trace([&] { store.invalidate(name); });
              },
          .check =
              [before = SharedStoreFixture().latest_epoch()](SharedStoreFixture& fixture,
                                                             bool finished) {
                const bool alive = fixture.is_valid(0);
                CHECK(alive ? !finished : fixture.latest_epoch() != before);
                CHECK(alive == fixture.has(0));
              },
          .least_kept = 0};
}

}  // namespace

TEST(a_kill_while_taking_or_releasing_the_lock_frees_it) {
  kill_at_each_step({.run =
                         [](Store& store) {
                           store.stats({});
                           SteppedProcess::trace([&] { const LockGuard lock(store.lock()); });
                         },
                     .real_kills = SIZE_MAX});
}

TEST(a_kill_while_adding_a_model_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    SteppedProcess::trace([&] { store.stamp({.model = 77, .version = 1, .function = 2}); });
  }});
}

TEST_EACH_POLICY(a_kill_while_reserving_with_eviction_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, SharedStoreFixture::kNew);
    Store::Reservation reservation;
    SteppedProcess::trace([&] {
      reservation = store.reserve(request.key, 3, 5 * kKiB);
      CHECK(reservation.pin && store.state().counters(request.key.stamp.model_slot).evictions > 0);
    });
  }});
}

TEST_EACH_POLICY(a_kill_while_filling_and_publishing_leaves_all_of_an_answer_or_none) {
  kill_at_each_step(
      {.run =
           [](Store& store) {
             Request request(store, SharedStoreFixture::kNew);
             SteppedProcess::trace([&] { CHECK(request.put(200)); });
           },
       .check = [](SharedStoreFixture& fixture,
                   bool finished) { CHECK(fixture.has(SharedStoreFixture::kNew) || !finished); }});
}

TEST(a_kill_while_publishing_after_another_put_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, SharedStoreFixture::kNew);
    Pin late = store.reserve(request.key, 3, 200).pin;
    CHECK(late && request.put(200));
    SteppedProcess::trace([&] { CHECK(store.publish(request.key, std::move(late), {})); });
  }});
}

TEST(a_kill_while_finding_and_releasing_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, 12);  // at the end of the bucket's chain
    CHECK(request.get());
    SteppedProcess::trace([&] { CHECK(store.find(request.key, {})); });
  }});
}

TEST_EACH_POLICY(a_kill_while_draining_uses_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    for (const std::uint64_t number : {3, 15, 0, 3}) CHECK(Request(store, number).get());
    SteppedProcess::trace([&] {
      const LockGuard lock(store.lock());
      store.state().drain_all();
    });
  }});
}

TEST(a_kill_while_recording_does_no_harm_and_frees_the_ring) {
  kill_at_each_step({.run = [](Store& store) {
    Request request(store, SharedStoreFixture::kNew);
    store.stats({});
    SteppedProcess::trace([&] {
      Recording recording(store);
      CHECK(request.put(200) && request.get() && recording.take(0).records.size() == 2);
    });
  }});
}

TEST(a_kill_while_retiring_and_freeing_an_entry_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, 3);
    Pin reading = request.get();
    SteppedProcess::trace([&] {
      CHECK(store.erase(request.key) && store.state().has_retired());
      reading = {};
      const LockGuard lock(store.lock());
      CHECK(store.state().free_retired());
    });
  }});
}

#ifdef __x86_64__
TEST(the_trap_flag_can_stand_in_for_ptrace) {
  SteppedProcess::uses_ptrace = false;
  kill_at_each_step({[](Store& store) {
    Request request(store, SharedStoreFixture::kNew);
    SteppedProcess::trace([&] { CHECK(request.put(200)); });
  }});
}
#endif

TEST(a_kill_while_finding_an_expired_entry_does_no_harm) {
  kill_at_each_step(
      {.run =
           [](Store& store) {
             Request request(store, SharedStoreFixture::kNew);
             CHECK(store.publish(request.key, store.reserve(request.key, 3, 9).pin, {.ttl_ns = 1}));
             SteppedProcess::trace([&] { CHECK(!store.find(request.key, {})); });
           },
       .check = [](SharedStoreFixture& fixture,
                   bool) { CHECK(!fixture.has(SharedStoreFixture::kNew)); }});
}

TEST(a_kill_while_borrowing_what_the_survivor_views_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, SharedStoreFixture::kViewed);
    SteppedProcess::trace(
        [&] { CHECK(store.share(store.find(request.key, {.lend = true})).lent()); });
  }});
}

TEST(a_kill_while_releasing_the_last_pin_between_two_holes_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Pin view = Request(store, 13).get(true);
    CHECK(store.erase(Request(store, 12).key) && store.erase(Request(store, 13).key));
    store.sweep(std::nullopt);
    SteppedProcess::trace([&] { view = {}; });
  }});
}

TEST_EACH_POLICY(a_kill_while_erasing_does_no_harm) {
  // Entry 15 is in the middle of the bucket's chain.
  for (const std::uint64_t number : {3UL, 15UL, SharedStoreFixture::kViewed}) {
    kill_at_each_step({.run =
                           [=](Store& store) {
                             Request request(store, number);
                             SteppedProcess::trace([&] { CHECK(store.erase(request.key)); });
                           },
                       .check = [=](SharedStoreFixture& fixture,
                                    bool finished) { CHECK(!(fixture.has(number) && finished)); }});
  }
}

TEST_EACH_POLICY(a_kill_while_evicting_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    SteppedProcess::trace([&] { CHECK(store.evict(5) == 5); });
  }});
}

TEST(a_kill_while_invalidating_leaves_it_done_or_not_begun) {
  kill_at_each_step(invalidating(Request::model_of(0)));
  kill_at_each_step(invalidating(std::nullopt));
}

TEST(a_kill_while_sweeping_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    CHECK(Request(store, 2).put(100));  // same model as the stale entries, but current
    SteppedProcess::trace([&] { store.sweep(Request::model_of(2)); });
  }});
}

TEST(a_kill_while_taking_a_dead_process_slot_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    leave_a_dead_process(store);
    SteppedProcess::trace([&] { const LockGuard lock(store.lock()); });
  }});
}

TEST(a_kill_while_reclaiming_dead_pins_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    leave_a_dead_process(store);
    SteppedProcess::trace([&] {
      const LockGuard lock(store.lock());
      CHECK(store.membership().reclaim_dead_pins());
    });
  }});
}

TEST(a_kill_while_lending_views_to_a_child_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    const Pin view = Request(store, 3).get(true);
    SteppedProcess::trace([&] { store.fork_handler().before_fork(); });
  }});
}

TEST(a_kill_while_recovering_from_a_kill_does_no_harm) {
  kill_at_each_step({.run =
                         [](Store& store) {
                           const Pin view = Request(store, 3).get(true);
                           leave_a_dead_process(store);
                           {  // leaves the lock held, in the middle of a transaction
                             Store other(SharedStoreFixture::size(), test_secret(), 0,
                                         {.fd = store.region().fd(), .is_new = false});
                             CHECK(other.lock().acquire(StoreLock::Wait::kLong));
                             other.state().allocate(other.state().heap().largest_hole(), 2);
                           }
                           SteppedProcess::trace([&] { const LockGuard lock(store.lock()); });
                         },
                     .real_kills = 2});
}
