// Keeps a store usable in both parent and child after fork().
//
// The child gets a copy of a private store. Its lock is held across the fork, so that the copy is
// never made in the middle of a change. A shared store is not copied, so its lock is held only
// while the parent pins its borrowed views for the child.
#pragma once

#include "core/shared/membership.h"
#include "core/shared/process_locks.h"
#include "core/shared/reader_pool.h"
#include "core/shared/store_lock.h"

namespace servecore {

// Runs around every fork() of this process, for as long as it lives.
class ForkHandler {
 public:
  ForkHandler(StoreLock& lock, Membership& membership, ReaderPool& readers, ProcessLocks& locks);
  ~ForkHandler();
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;

  // pthread_atfork calls these on the thread that forks.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  StoreLock* lock_;
  Membership* membership_;
  ReaderPool* readers_;
  ProcessLocks* locks_;
};

}  // namespace servecore
