#include "bind/cache/cache_state.h"

#include <utility>

namespace servecore::bind {

void CacheState::open(py::object owner, py::object tiers, std::uint64_t default_ttl_ns,
                      bool is_exact) {
  if (phase_ != Phase::kNew) throw py::value_error("a cache cannot be opened twice");
  store = owner.cast<cuda::DeviceStore*>();
  store_id = store->id();
  ttl_ns = default_ttl_ns;
  exact = is_exact;
  store_owner_ = std::move(owner);
  if (!tiers.is_none()) tiers_ = std::move(tiers);
  phase_ = Phase::kOpen;
}

void CacheState::close() {
  ThreadState* thread = enter();
  if (thread == nullptr) return;
  const py::object tiers = tiers_;
  const bool is_first = phase_.exchange(Phase::kClosed) == Phase::kOpen;
  leave(*thread);
  if (is_first && tiers) tiers.attr("close")();
}

[[gnu::noinline]] void CacheState::release_if_idle() {
  // The phase is read first. Counts that were read while the cache was open would prove nothing.
  Phase phase = phase_;
  bool is_idle = phase == Phase::kClosed;
  threads_.for_each([&](const ThreadState& thread) { is_idle = is_idle && thread.calls == 0; });
  if (!is_idle || !phase_.compare_exchange_strong(phase, Phase::kReleased)) return;
  store_owner_ = {};
  tiers_ = {};
}

}  // namespace servecore::bind
