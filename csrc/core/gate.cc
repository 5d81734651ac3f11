#include "core/gate.h"

#include <cerrno>
#include <ctime>
#include <map>
#include <new>
#include <utility>

#include "core/fork.h"

namespace servecore {
namespace {

constexpr long kSliceNs = 50'000'000;
constexpr int kBriefSlices = 5;
constexpr int kLongSlices = 40;
constexpr int kSpins = 200;

// Claims lie past the members' bytes.
std::int64_t claim_byte(std::uint64_t id) {
  return Member::kMost + static_cast<std::int64_t>(id >> 2U);
}

}  // namespace

Gate::Gate(Ledger& ledger, int segment_fd)
    : ledger_(&ledger), mutex_(&ledger.header().mutex), segment_fd_(segment_fd) {
  guard_forks(*this);
}

Gate::~Gate() { stop_guarding_forks(*this); }

// The wait is in slices, because a waiter that is killed can take another's wake-up with it.
// It uses timedlock and not clocklock, which ThreadSanitizer misreads.
[[gnu::noinline]] int Gate::wait_for_lock(Patience patience) {
  int result = EBUSY;
  for (int spin = 0; spin < kSpins && result == EBUSY; ++spin)
    result = pthread_mutex_trylock(mutex_);
  int slices = patience == Patience::kLong ? kLongSlices : kBriefSlices;
  if (patience == Patience::kBrief && stalled_.load(std::memory_order_relaxed)) slices = 0;
  for (; slices > 0 && (result == EBUSY || result == ETIMEDOUT); --slices) {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += kSliceNs;
    deadline.tv_sec += deadline.tv_nsec / 1'000'000'000;
    deadline.tv_nsec %= 1'000'000'000;
    result = pthread_mutex_timedlock(mutex_, &deadline);
  }
  return result;
}

[[gnu::noinline]] bool Gate::enter_shared(Patience patience) {
  int result = pthread_mutex_trylock(mutex_);
  if (result == EBUSY) result = wait_for_lock(patience);
  if (result == EOWNERDEAD) {
    ledger_->rebuild();
    pthread_mutex_consistent(mutex_);
    behind_ = true;
  } else if (result != 0) {
    stalled_ = true;
    behind_ = true;
    return false;
  }
  if (behind_.load(std::memory_order_relaxed) && !catch_up()) [[unlikely]] {
    leave();
    return false;
  }
  return true;
}

// Requires: both locks.
std::optional<Member> Gate::join() {
  std::optional<Member> joined = Member::join(segment_fd_);
  if (!joined) return joined;
  // Whatever is pinned under this number is a dead predecessor's.
  ledger_->unpin_if(
      [&](PinTable::Holder holder) { return (holder & ~PinTable::kLent) == holder_of(*joined); });
  return joined;
}

[[gnu::noinline]] bool Gate::catch_up() {
  {
    const std::scoped_lock lock(local_);
    if (!member_) member_ = join();
    if (!member_) return false;
    member_holder_ = holder_of(*member_);
    if (frozen_generations_ > 0) inherited_.clear();
    generation_ += frozen_generations_.exchange(0);
    for (const Ticket& ticket : std::exchange(deferred_, {})) unpin(ticket);
    stalled_ = false;
    behind_ = false;
  }
  bury_dead();
  return true;
}

[[gnu::noinline]] bool Gate::bury_dead() {
  if (!member_) return false;
  std::map<PinTable::Holder, bool> dead{{member_holder_, false}};
  return ledger_->unpin_if([&](PinTable::Holder holder) {
    const auto [known, is_new] = dead.try_emplace(holder & ~PinTable::kLent);
    if (is_new) {
      known->second =
          !member_->locks.is_locked_by_other(static_cast<std::int64_t>(holder >> 1U) - 1);
    }
    return known->second;
  });
}

[[gnu::noinline]] void Gate::unpin_later(const Ticket& ticket) {
  const std::scoped_lock lock(local_);
  deferred_.push_back(ticket);
  behind_ = true;
}

[[gnu::noinline]] void Gate::unpin_inherited(Ref entry) {
  if (const auto found = inherited_.find(entry); found != inherited_.end()) {
    ledger_->unpin(found->second);
    inherited_.erase(found);
  }
}

const ByteLocks& Gate::claims() {
  const std::scoped_lock lock(local_);
  if (!claims_.is_open()) claims_ = ByteLocks(segment_fd_);
  return claims_;
}

// If claims cannot be made at all, everyone computes.
bool Gate::claim(std::uint64_t id) {
  return !claims().is_open() || claims().try_lock(claim_byte(id));
}

void Gate::unclaim(std::uint64_t id) { claims().unlock(claim_byte(id)); }

bool Gate::is_claimed_elsewhere(std::uint64_t id) {
  return claims().is_open() && claims().is_locked_by_other(claim_byte(id));
}

// The child inherits our views, and we may drop ours before it runs. So it is made a member now,
// with a pin of its own for each. Requires: both locks.
void Gate::lend_to_child() {
  std::vector<Ref> lent;
  for (const PinTable::Record& record : ledger_->pins().records()) {
    if (record.holder == (member_holder_ | PinTable::kLent)) lent.push_back(record.entry);
  }
  if (!lent.empty() && ledger_->pins().can_lend(lent.size())) child_ = join();
  child_needs_our_pins_ = !lent.empty() && !child_;
  if (!child_) return;
  for (const Ref entry : lent) {
    child_inherits_.emplace(entry, ledger_->pin(entry, holder_of(*child_) | PinTable::kLent));
  }
}

void Gate::before_fork() {
  const bool entered = enter(Patience::kBrief);
  local_.lock();
  if (!is_shared()) return;
  child_needs_our_pins_ = !entered;
  if (!entered) return;
  lend_to_child();
  leave();
}

void Gate::after_fork_in_parent() {
  if (child_needs_our_pins_) {
    // A new generation gives back none of today's pins. They go when we and the child have ended.
    ++frozen_generations_;
    behind_ = true;
  }
  child_.reset();
  child_inherits_.clear();
  local_.unlock();
  if (!is_shared()) leave();
}

void Gate::after_fork_in_child() {
  if (!is_shared()) {
    ledger_->unpin_if([](PinTable::Holder holder) {
      return holder != PinTable::kLent && holder != this_thread();
    });
    local_.unlock();
    return leave();
  }
  if (child_needs_our_pins_ && member_) ancestors_.push_back(std::move(*member_));
  member_ = std::exchange(child_, std::nullopt);
  claims_ = {};
  deferred_.clear();
  // Another thread of the parent may have been changing the old map, so it is not destroyed.
  new (&inherited_) Inherited(std::exchange(child_inherits_, {}));
  generation_ += frozen_generations_.exchange(0) + 1;
  behind_ = true;
  local_.unlock();
}

}  // namespace servecore
