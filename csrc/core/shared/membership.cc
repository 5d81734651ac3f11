#include "core/shared/membership.h"

#include <utility>

#include "core/base/clock.h"

namespace servecore {
namespace {

constexpr std::uint64_t kReclaimIntervalNs = 10'000'000;

}  // namespace

// Requires: the store's lock and mutex_.
std::optional<ProcessSlot> Membership::join() {
  std::optional<ProcessSlot> joined = ProcessSlot::acquire(segment_fd_);
  if (!joined) return joined;
  // Any pins recorded under this slot belong to a dead process that held it earlier.
  state_->unpin_if(
      [&](PinTable::Holder holder) { return (holder & ~PinTable::kLent) == holder_of(*joined); });
  return joined;
}

// Requires: the store's lock and mutex_.
void Membership::retire() {
  if (slot_) {
    Retired retired{.slot = std::move(*slot_)};
    const PinTable::Holder holder = holder_of(retired.slot);
    for (const PinTable::Record& record : state_->pins().records()) {
      if (record.holder == (holder | PinTable::kLent)) ++retired.views;
      if (record.holder == holder && generation_ >= first_generation_) ++retired.others;
    }
    if (retired.views + retired.others > 0) retired_.emplace(generation_, std::move(retired));
  }
  slot_.reset();
  inherited_.clear();
  ++generation_;
  must_retire_ = false;
}

[[gnu::noinline]] bool Membership::catch_up() {
  std::vector<PinToken> deferred;
  {
    const std::scoped_lock lock(mutex_);
    if (must_retire_) retire();
    if (!slot_) slot_ = join();
    if (!slot_) return false;
    holder_ = holder_of(*slot_);
    deferred.swap(deferred_);
    needs_catch_up_ = false;
  }
  for (const PinToken& token : deferred) unpin(token);
  reclaim_dead_pins();
  return true;
}

[[gnu::noinline]] bool Membership::reclaim_dead_pins() {
  if (!slot_) return false;
  std::map<PinTable::Holder, bool> dead{{holder_, false}};
  return state_->unpin_if([&](PinTable::Holder holder) {
    const auto [known, is_new] = dead.try_emplace(holder & ~PinTable::kLent);
    if (is_new) {
      known->second = !slot_->locks.is_locked_by_other(static_cast<std::int64_t>(holder >> 1U) - 1);
    }
    return known->second;
  });
}

// Live processes may hold all the pins that can be lent. A search that finds nothing is therefore
// not repeated for kReclaimIntervalNs, or every lookup would pay for one.
[[gnu::noinline]] bool Membership::can_lend_after_reclaim() {
  if (!is_shared() || now_ns() < next_reclaim_ns_) return false;
  if (reclaim_dead_pins()) return state_->pins().can_lend();
  next_reclaim_ns_ = now_ns() + kReclaimIntervalNs;
  return false;
}

[[gnu::noinline]] void Membership::unpin_later(const PinToken& token) {
  const std::scoped_lock lock(mutex_);
  deferred_.push_back(token);
  needs_catch_up_ = true;
}

// Releases a pin that was taken under an earlier process slot: one that was retired, or the
// parent's.
[[gnu::noinline]] void Membership::unpin_older(const PinToken& token) {
  if (!token.lent && token.generation < first_generation_) return;  // a child inherits only views
  const std::scoped_lock lock(mutex_);
  if (const auto found = retired_.lower_bound(token.generation); found != retired_.end()) {
    Retired& retired = found->second;
    if (!token.lent) state_->unpin(token.slot);
    --(token.lent ? retired.views : retired.others);
    if (retired.views + retired.others == 0) retired_.erase(found);
  } else if (const auto pin = inherited_.find(token.entry); pin != inherited_.end()) {
    state_->unpin(pin->second);
    inherited_.erase(pin);
  }
}

// The child will inherit our views, and we may drop ours before it runs. So it is given a process
// slot now, with its own pin for each view. Returns false if there are too few pins or no slot.
// Requires: the store's lock and mutex_.
bool Membership::lend_to_child() {
  std::vector<Ref> lent;
  for (const PinTable::Record& record : state_->pins().records()) {
    if (record.holder == (holder_ | PinTable::kLent)) lent.push_back(record.entry);
  }
  if (lent.empty()) return true;
  if (!state_->pins().can_lend(lent.size())) reclaim_dead_pins();
  if (state_->pins().can_lend(lent.size())) child_slot_ = join();
  if (!child_slot_) return false;
  const PinTable::Holder holder = holder_of(*child_slot_) | PinTable::kLent;
  for (const Ref entry : lent) child_pins_.emplace(entry, state_->pin(entry, holder));
  return true;
}

void Membership::before_fork(bool has_store_lock) {
  mutex_.lock();
  if (is_shared() && !(has_store_lock && lend_to_child())) {
    must_retire_ = true;
    needs_catch_up_ = true;
  }
}

void Membership::after_fork_in_parent() {
  child_slot_.reset();
  child_pins_.clear();
  mutex_.unlock();
}

void Membership::after_fork_in_child() {
  if (!is_shared()) {
    // Only the thread that forked exists in the child, so release the other threads' pins.
    state_->unpin_if([](PinTable::Holder holder) {
      return holder != PinTable::kLent && holder != this_thread();
    });
    mutex_.unlock();
    return;
  }
  first_generation_ = generation_ + 1;
  for (auto& [generation, retired] : retired_) retired.others = 0;
  std::erase_if(retired_, [](const auto& item) { return item.second.views == 0; });
  if (!must_retire_) {
    slot_ = std::exchange(child_slot_, std::nullopt);
    inherited_ = std::exchange(child_pins_, {});
    ++generation_;
  }
  needs_catch_up_ = true;
  mutex_.unlock();
}

}  // namespace servecore
