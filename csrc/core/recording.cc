#include "core/recording.h"

#include <algorithm>
#include <stdexcept>

namespace servecore {
namespace {

constexpr std::size_t kMaxRingBytes = std::size_t{4} << 20U;
constexpr std::size_t kHeapBytesPerRingByte = 16;

}  // namespace

Recording::Recording(Store& store) : store_(&store) {
  StoreState& state = store.state_;
  const std::size_t bytes = std::min(state.heap_bytes() / kHeapBytesPerRingByte, kMaxRingBytes);
  const auto require_no_recording = [&] {
    if (state.header().trace != kNone)
      throw std::invalid_argument("the cache is already being recorded");
  };
  Pin block;  // declared first, since releasing it takes the lock
  RequiredLockGuard lock(store.lock_);
  store.reclaim();  // the last recorder may have died
  require_no_recording();
  if (!store.allocate(lock, granules_for(sizeof(Entry) + bytes), 0, block) ||
      !store.membership_.can_lend()) {
    throw std::invalid_argument(
        "the cache has no room to record, because too much of it is borrowed");
  }
  require_no_recording();  // making room may have released the lock
  store.attach(pin_, block.token_.entry, true);
  Entry& entry = *pin_.entry_;
  entry.request_size = entry.head_size = 0;
  entry.body_size = bytes;
  ring().reset();
  state.trace_to(block.token_.entry);
}

Recording::Taken Recording::take(unsigned sample_shift) {
  ring().set_sample_shift(sample_shift);
  LockGuard lock(store_->lock_);
  if (lock) store_->state_.drain_all();
  const TraceRing::Mark mark = ring().mark();
  lock.unlock();
  return {.records = ring().take_until(mark), .totals = mark.totals};
}

void Recording::stop() {
  const LockGuard lock(store_->lock_);
  if (lock && store_->state_.header().trace == pin_.token_.entry) store_->state_.trace_to(kNone);
}

}  // namespace servecore
