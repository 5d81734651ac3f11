#include "core/fork.h"

#include <mutex>
#include <vector>

namespace servecore {
namespace {

struct Guarded {
  std::mutex mutex;
  std::vector<Ledger*> ledgers;
};

// Never destroyed: a store may outlive static destructors.
Guarded& guarded() {
  static auto* const instance = new Guarded;
  return *instance;
}

void lock_all() {
  guarded().mutex.lock();
  for (const Ledger* ledger : guarded().ledgers) ledger->lock();
}

void unlock_all() {
  for (const Ledger* ledger : guarded().ledgers) ledger->unlock();
  guarded().mutex.unlock();
}

void enter_child() {
  for (Ledger* ledger : guarded().ledgers) {
    const auto records = ledger->pins().records();
    for (std::uint32_t slot = 0; slot < records.size(); ++slot) {
      const PinTable::Record& record = records[slot];
      const bool inherited = record.holder == PinTable::kLent || record.holder == this_thread();
      if (record.entry != kNone && !inherited) ledger->unpin(slot);
    }
  }
  unlock_all();
}

}  // namespace

ForkGuard::ForkGuard(Ledger& ledger) : ledger_(&ledger) {
  Guarded& all = guarded();
  [[maybe_unused]] static const int installed = pthread_atfork(lock_all, unlock_all, enter_child);
  const std::scoped_lock lock(all.mutex);
  all.ledgers.push_back(ledger_);
}

ForkGuard::~ForkGuard() {
  const std::scoped_lock lock(guarded().mutex);
  std::erase(guarded().ledgers, ledger_);
}

}  // namespace servecore
