#include "bind/device/reads.h"

#include "bind/python/gil.h"

namespace servecore::bind {

Encoded DeviceReads::open(const Pin& pin) {
  source_.arena = store_->has_arena() ? store_->arena_block(pin) : Bytes();
  source_.in_place = {};
  source_.location = store_->location();
  return {.head = pin.head(), .body = pin.body(), .device = &source_};
}

Encoded DeviceReads::open(Bytes flat, std::span<const DeviceBuffer> in_place) {
  source_.arena = {};
  source_.in_place = in_place;
  source_.location = cuda::kPageableHost;
  Encoded encoded = Encoded::from_flat(flat);
  encoded.device = &source_;
  return encoded;
}

void DeviceReads::keep(const Pin& pin) {
  if (source_.transfer.empty()) return;
  Pin kept = store_->share(pin);
  if (!kept && store_->has_readers()) {
    without_gil([&] { store_->reap(); });
    kept = store_->share(pin);
  }
  if (!kept) return wait();
  pins_.push_back(std::move(kept));
}

void DeviceReads::finish() {
  if (source_.transfer.empty()) return;
  without_gil([&] {
    store_->reap_if_due();
    cuda::Fence fence = source_.transfer.fence();
    store_->keep_until(std::move(fence), std::exchange(pins_, {}));
  });
}

void DeviceReads::wait() {
  if (source_.transfer.empty()) return;
  without_gil([&] { source_.transfer.wait(); });
  pins_.clear();
}

}  // namespace servecore::bind
