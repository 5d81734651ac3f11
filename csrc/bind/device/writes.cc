#include "bind/device/writes.h"

#include <utility>
#include <vector>

namespace servecore::bind {

std::size_t insert_all(cuda::DeviceStore& store, std::span<const Insertion> insertions,
                       Store::Lifetime lifetime) {
  // Check the streams before reserving anything, so that a call that must fail evicts nothing.
  for (const Insertion& insertion : insertions) {
    for (const DeviceBuffer& buffer : insertion.response->device_buffers()) {
      const cuda::Device::Current current(*buffer.stream.device);
      buffer.stream.refuse_capture();
      store.prepare(*buffer.stream.device);
    }
  }
  store.reap();

  std::size_t held = 0;
  std::vector<std::pair<const Key*, Pin>> filling;
  cuda::Transfer transfer;  // declared after `filling`, so that it waits before that is freed
  const auto publish = [&] {
    transfer.wait();
    for (auto& [key, pin] : filling) held += store.publish(*key, std::move(pin), lifetime) ? 1 : 0;
    filling.clear();
  };
  for (const auto& [key, response] : insertions) {
    const bool in_arena = store.has_arena();
    const auto reserve = [&, &key = key, response = response](bool last_try) {
      return store.reserve(
          key, response->head_size(), response->body_size(!in_arena),
          {.arena_size = in_arena ? response->device_size() : 0, .count_rejection = last_try});
    };
    // If pending copies pin the space that we need, wait for them and try again before rejecting.
    const bool can_wait = store.has_readers() || !filling.empty();
    Store::Reservation reservation = reserve(!can_wait);
    if (!reservation.pin && !reservation.held && can_wait) {
      publish();
      store.reap(true);
      reservation = reserve(true);
    }
    held += reservation.held ? 1 : 0;
    if (!reservation.pin) continue;
    std::byte* body = reservation.pin.body().data();
    response->write(reservation.pin.head().data(), body);
    std::byte* device_part =
        in_arena ? store.arena_block(reservation.pin).data() : body + response->body_size(false);
    filling.emplace_back(&key, std::move(reservation.pin));
    response->add_device_copies(transfer, device_part, store.location());
  }
  publish();
  return held;
}

}  // namespace servecore::bind
