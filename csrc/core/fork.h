// Keeps a ledger usable in the child of a fork, whatever other threads were doing.
#pragma once

#include <pthread.h>

#include "core/ledger.h"

namespace servecore {

// The same in a forked child as in the thread that forked.
inline PinTable::Holder this_thread() { return static_cast<PinTable::Holder>(pthread_self()); }

// While this lives, fork() waits for the ledger's lock, and the child gives back the pins and
// reservations of the threads that it did not inherit. Lent pins stay, since their views do.
class ForkGuard {
 public:
  explicit ForkGuard(Ledger& ledger);
  ~ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

 private:
  Ledger* ledger_;
};

}  // namespace servecore
