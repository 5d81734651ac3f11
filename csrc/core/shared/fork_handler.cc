#include "core/shared/fork_handler.h"

#include <pthread.h>

#include <mutex>
#include <vector>

#include "core/shared/membership.h"

namespace servecore {
namespace {

struct Guarded {
  std::mutex mutex;
  std::vector<Gate*> gates;
};

// Never destroyed: a store may outlive static destructors.
Guarded& guarded() {
  static auto* const instance = new Guarded;
  return *instance;
}

void before_fork() {
  guarded().mutex.lock();
  for (Gate* gate : guarded().gates) gate->before_fork();
}

template <void (Gate::*kHandler)()>
void after_fork() {
  for (Gate* gate : guarded().gates) (gate->*kHandler)();
  guarded().mutex.unlock();
}

}  // namespace

void guard_forks(Gate& gate) {
  Guarded& all = guarded();
  [[maybe_unused]] static const int installed = pthread_atfork(
      before_fork, after_fork<&Gate::after_fork_in_parent>, after_fork<&Gate::after_fork_in_child>);
  const std::scoped_lock lock(all.mutex);
  all.gates.push_back(&gate);
}

void stop_guarding_forks(Gate& gate) {
  const std::scoped_lock lock(guarded().mutex);
  std::erase(guarded().gates, &gate);
}

}  // namespace servecore
