#include "core/shared/fork_handler.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace servecore {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<ForkHandler*> handlers;
};

// Never destroyed: a store may outlive static destructors.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void run_before_fork() {
  registry().mutex.lock();
  for (ForkHandler* handler : registry().handlers) handler->before_fork();
}

template <void (ForkHandler::*kStep)()>
void run_after_fork() {
  for (ForkHandler* handler : registry().handlers) (handler->*kStep)();
  registry().mutex.unlock();
}

}  // namespace

ForkHandler::ForkHandler(StoreLock& lock, Membership& membership, ReaderPool& readers,
                         ProcessLocks& locks)
    : lock_(&lock), membership_(&membership), readers_(&readers), locks_(&locks) {
  Registry& all = registry();
  [[maybe_unused]] static const int installed =
      pthread_atfork(run_before_fork, run_after_fork<&ForkHandler::after_fork_in_parent>,
                     run_after_fork<&ForkHandler::after_fork_in_child>);
  const std::scoped_lock guard(all.mutex);
  all.handlers.push_back(this);
}

ForkHandler::~ForkHandler() {
  const std::scoped_lock guard(registry().mutex);
  std::erase(registry().handlers, this);
}

void ForkHandler::before_fork() {
  const bool locked = lock_->acquire(StoreLock::Wait::kShort);
  membership_->before_fork(locked);
  if (locked && membership_->is_shared()) lock_->release();
  lock_->before_fork();
  readers_->before_fork();
  locks_->before_fork();
}

void ForkHandler::after_fork_in_parent() {
  locks_->after_fork_in_parent();
  readers_->after_fork_in_parent();
  lock_->after_fork_in_parent();
  membership_->after_fork_in_parent();
  if (!membership_->is_shared()) lock_->release();
}

void ForkHandler::after_fork_in_child() {
  locks_->after_fork_in_child();
  readers_->after_fork_in_child();
  lock_->after_fork_in_child();
  membership_->after_fork_in_child();
  if (!membership_->is_shared()) lock_->release();
}

}  // namespace servecore
