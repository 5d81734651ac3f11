// SIGKILL at every instruction of every change to a shared store.
//
// A victim is single-stepped through the change. After each instruction that alters the segment, a
// survivor is checked on a copy of it; a kill after any other would leave the same bytes. Since a
// real kill costs a replay, only some of those instructions get one as well.
#include <sched.h>

#include <functional>
#include <thread>

#include "kills/shared_store_fixture.h"
#include "kills/stepped_process.h"

namespace {

struct Change {
  std::function<void(Store&)> run;  // in the victim; calls Victim::trace
  std::function<void(Scene&, bool finished)> check = [](Scene&, bool) {};
  std::size_t real_kills = 10;
};

// A step is several times faster when both processes are on one core.
void stay_on_this_core() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  CPU_SET(sched_getcpu(), &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

Victim start(const Scene& scene, const Change& change) {
  return Victim([&] {
    Store store = scene.attach();
    change.run(store);
  });
}

void check(Scene& scene, const Change& change, bool finished) {
  alarm(60);  // a hang ends the run
  change.check(scene, finished);
  scene.check_survivor();
}

// Returns how many instructions the change takes.
std::size_t check_copies(const Change& change) {
  Scene scene;
  std::size_t steps = 0;
  std::size_t states = 0;
  {
    Victim victim = start(scene, change);
    std::vector<std::byte> last(scene.bytes().size());
    for (; victim.step(); ++steps) {
      if (same_bytes(last, scene.bytes())) continue;
      std::ranges::copy(scene.bytes(), last.begin());
      Scene copy;
      copy.take_over(scene, victim.pid());
      check(copy, change, false);
      ++states;
    }
  }
  check(scene, change, true);
  std::printf("  %zu instructions, %zu states", steps, states);
  CHECK(states > 2);
  return steps;
}

void kill_at_each_step(const Change& change) {
  if (!Victim::uses_ptrace && !Victim::kHasTrapFlag) {
    std::printf("  SKIPPED: ptrace is refused, so only the random kills in tests/shared can run\n");
    return;
  }
  stay_on_this_core();
  const std::size_t steps = check_copies(change);
  const std::size_t kills = std::min(steps, change.real_kills);
  for (std::size_t kill = 1; kill <= kills; ++kill) {
    Scene scene;
    {
      Victim victim = start(scene, change);
      for (std::size_t left = kill * steps / (kills + 1); left > 0 && victim.step();) --left;
    }
    check(scene, change, false);
  }
  std::printf(", %zu real kills\n", kills + 1);
}

// Leaves the pins of a member that is dead, on a listed entry and on a reservation.
void leave_a_dead_member(const Store& store) {
  Store other(Scene::kBytes, test_secret(), 0, {.fd = store.region().fd(), .is_new = false});
  Request listed(other, 7);
  Request unlisted(other, 50);
  // Never destroyed, so never given back.
  CHECK(*new Pin(listed.get(true)) && *new Pin(other.reserve(unlisted.key, 3, 100).pin));
}

// Once the counter has moved, keys are trusted only as far as their epochs say.
Change invalidating(std::optional<NameId> name) {
  return {.run =
              [=](Store& store) {
                store.stats({});
                Victim::trace([&] { store.invalidate(name); });
              },
          .check =
              [before = Scene().latest_epoch()](Scene& scene, bool finished) {
                const bool alive = scene.is_alive(0);  // recovery may finish the change
                const bool began = scene.latest_epoch() != before;
                CHECK(began || !finished);
                CHECK(alive == !began && !(began && scene.has(0)));
              }};
}

}  // namespace

TEST(a_kill_while_taking_or_leaving_the_lock_frees_it) {
  kill_at_each_step({.run =
                         [](Store& store) {
                           store.stats({});
                           Victim::trace([&] { const Lock lock(store.gate()); });
                         },
                     .real_kills = SIZE_MAX});
}

TEST(a_kill_while_naming_a_new_model_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    Victim::trace([&] { store.stamp({.model = 77, .version = 1, .function = 2}); });
  }});
}

TEST(a_kill_while_reserving_with_eviction_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, Scene::kNew);
    Store::Reservation room;
    Victim::trace([&] {
      room = store.reserve(request.key, 3, 5 * kKiB);
      CHECK(room.pin && store.ledger().counters(request.key.stamp.model_slot).evictions > 0);
    });
  }});
}

TEST(a_kill_while_filling_and_publishing_leaves_all_of_an_answer_or_none) {
  kill_at_each_step(
      {.run =
           [](Store& store) {
             Request request(store, Scene::kNew);
             Victim::trace([&] { CHECK(request.put(200)); });
           },
       .check = [](Scene& scene, bool finished) { CHECK(scene.has(Scene::kNew) || !finished); }});
}

TEST(a_kill_while_publishing_after_a_rival_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, Scene::kNew);
    Pin late = store.reserve(request.key, 3, 200).pin;
    CHECK(late && request.put(200));
    Victim::trace([&] { CHECK(store.publish(request.key, std::move(late), {})); });
  }});
}

TEST(a_kill_while_finding_and_releasing_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, 3);
    Victim::trace([&] { CHECK(store.find(request.key, {})); });
  }});
}

TEST(the_trap_flag_can_stand_in_for_ptrace) {
  if (!Victim::kHasTrapFlag) return;
  const bool before = std::exchange(Victim::uses_ptrace, false);
  kill_at_each_step({[](Store& store) {
    Request request(store, Scene::kNew);
    Victim::trace([&] { CHECK(request.put(200)); });
  }});
  Victim::uses_ptrace = before;
}

TEST(a_kill_while_finding_an_expired_entry_does_no_harm) {
  kill_at_each_step(
      {.run =
           [](Store& store) {
             Request request(store, Scene::kNew);
             CHECK(store.publish(request.key, store.reserve(request.key, 3, 9).pin, {.ttl_ns = 1}));
             Victim::trace([&] { CHECK(!store.find(request.key, {})); });
           },
       .check = [](Scene& scene, bool) { CHECK(!scene.has(Scene::kNew)); }});
}

TEST(a_kill_while_borrowing_what_the_survivor_views_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Request request(store, Scene::kViewed);
    Victim::trace([&] { CHECK(store.share(store.find(request.key, {.lend = true})).lent()); });
  }});
}

TEST(a_kill_while_releasing_the_last_pin_between_two_holes_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    Pin view = Request(store, 13).get(true);
    CHECK(store.erase(Request(store, 12).key) && store.erase(Request(store, 13).key));
    store.sweep({});
    Victim::trace([&] { view = {}; });
  }});
}

TEST(a_kill_while_erasing_does_no_harm) {
  for (const std::uint64_t number : {std::uint64_t{3}, Scene::kViewed}) {
    kill_at_each_step(
        {.run =
             [=](Store& store) {
               Request request(store, number);
               Victim::trace([&] { CHECK(store.erase(request.key)); });
             },
         .check = [=](Scene& scene, bool finished) { CHECK(!(scene.has(number) && finished)); }});
  }
}

TEST(a_kill_while_evicting_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    Victim::trace([&] { CHECK(store.evict(5) == 5); });
  }});
}

TEST(a_kill_while_invalidating_leaves_it_done_or_not_begun) {
  kill_at_each_step(invalidating(Request::model_of(0)));
  kill_at_each_step(invalidating(std::nullopt));
}

TEST(a_kill_while_sweeping_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    CHECK(Request(store, 2).put(100));  // of the same model as the stale ones, and it stays
    Victim::trace([&] { store.sweep(Request::model_of(2)); });
  }});
}

TEST(a_kill_while_joining_in_a_dead_members_place_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    leave_a_dead_member(store);
    Victim::trace([&] { const Lock lock(store.gate()); });
  }});
}

TEST(a_kill_while_burying_the_dead_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    store.stats({});
    leave_a_dead_member(store);
    Victim::trace([&] {
      const Lock lock(store.gate());
      CHECK(store.gate().bury_dead());
    });
  }});
}

TEST(a_kill_while_lending_views_to_a_child_does_no_harm) {
  kill_at_each_step({[](Store& store) {
    const Pin view = Request(store, 3).get(true);
    Victim::trace([&] { store.gate().before_fork(); });
  }});
}

TEST(a_kill_while_recovering_from_a_kill_does_no_harm) {
  kill_at_each_step({.run =
                         [](Store& store) {
                           const Pin view = Request(store, 3).get(true);
                           leave_a_dead_member(store);
                           std::thread([&] {  // ends in the middle of an invalidation
                             CHECK(store.gate().enter(Gate::Patience::kLong));
                             store.ledger().header().changing_epochs = true;
                           })
                               .join();
                           Victim::trace([&] { const Lock lock(store.gate()); });
                         },
                     .check = [](Scene& scene, bool) { CHECK(!scene.is_alive(0)); },
                     .real_kills = 2});
}
