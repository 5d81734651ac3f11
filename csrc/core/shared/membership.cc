#include "core/shared/membership.h"

#include <cerrno>
#include <ctime>
#include <utility>

#include "core/base/clock.h"
#include "core/shared/fork_handler.h"

namespace servecore {
namespace {

constexpr long kSliceNs = 50'000'000;
constexpr int kBriefSlices = 5;
constexpr int kLongSlices = 40;
constexpr int kSpins = 200;
constexpr std::uint64_t kBurialIntervalNs = 10'000'000;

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

// Requires: both locks.
void Gate::retire() {
  if (member_) {
    Retired retired{.member = std::move(*member_)};
    const PinTable::Holder holder = holder_of(retired.member);
    for (const PinTable::Record& record : ledger_->pins().records()) {
      if (record.holder == (holder | PinTable::kLent)) ++retired.views;
      if (record.holder == holder && generation_ >= first_generation_) ++retired.others;
    }
    if (retired.views + retired.others > 0) retired_.emplace(generation_, std::move(retired));
  }
  member_.reset();
  inherited_.clear();
  ++generation_;
  must_retire_ = false;
}

[[gnu::noinline]] bool Gate::catch_up() {
  std::vector<Ticket> deferred;
  {
    const std::scoped_lock lock(local_);
    if (must_retire_) retire();
    if (!member_) member_ = join();
    if (!member_) return false;
    member_holder_ = holder_of(*member_);
    deferred.swap(deferred_);
    stalled_ = false;
    behind_ = false;
  }
  for (const Ticket& ticket : deferred) unpin(ticket);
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

// The living may have borrowed everything, and then not every lookup should pay for a search.
[[gnu::noinline]] bool Gate::can_lend_after_burial() {
  if (!is_shared() || now_ns() < next_burial_ns_) return false;
  if (bury_dead()) return ledger_->pins().can_lend();
  next_burial_ns_ = now_ns() + kBurialIntervalNs;
  return false;
}

[[gnu::noinline]] void Gate::unpin_later(const Ticket& ticket) {
  const std::scoped_lock lock(local_);
  deferred_.push_back(ticket);
  behind_ = true;
}

[[gnu::noinline]] void Gate::unpin_older(const Ticket& ticket) {
  if (!ticket.lent && ticket.generation < first_generation_) return;  // only views are inherited
  const std::scoped_lock lock(local_);
  if (const auto found = retired_.lower_bound(ticket.generation); found != retired_.end()) {
    Retired& retired = found->second;
    if (!ticket.lent) ledger_->unpin(ticket.slot);
    --(ticket.lent ? retired.views : retired.others);
    if (retired.views + retired.others == 0) retired_.erase(found);
  } else if (const auto pin = inherited_.find(ticket.entry); pin != inherited_.end()) {
    ledger_->unpin(pin->second);
    inherited_.erase(pin);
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
// with a pin of its own for each. Returns false if that cannot be done. Requires: both locks.
bool Gate::lend_to_child() {
  std::vector<Ref> lent;
  for (const PinTable::Record& record : ledger_->pins().records()) {
    if (record.holder == (member_holder_ | PinTable::kLent)) lent.push_back(record.entry);
  }
  if (lent.empty()) return true;
  if (!ledger_->pins().can_lend(lent.size())) bury_dead();
  if (ledger_->pins().can_lend(lent.size())) child_ = join();
  if (!child_) return false;
  const PinTable::Holder holder = holder_of(*child_) | PinTable::kLent;
  for (const Ref entry : lent) child_inherits_.emplace(entry, ledger_->pin(entry, holder));
  return true;
}

void Gate::before_fork() {
  const bool entered = enter(Patience::kBrief);
  local_.lock();
  if (!is_shared()) return;
  if (!entered || !lend_to_child()) {
    must_retire_ = true;
    behind_ = true;
  }
  if (entered) leave();
}

void Gate::after_fork_in_parent() {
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
  claims_ = {};
  first_generation_ = generation_ + 1;
  for (auto& [generation, retired] : retired_) retired.others = 0;
  std::erase_if(retired_, [](const auto& item) { return item.second.views == 0; });
  if (!must_retire_) {
    member_ = std::exchange(child_, std::nullopt);
    inherited_ = std::exchange(child_inherits_, {});
    ++generation_;
  }
  behind_ = true;
  local_.unlock();
}

}  // namespace servecore
