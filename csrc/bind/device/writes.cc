#include "bind/device/writes.h"

#include <utility>
#include <vector>

namespace servecore::bind {

std::size_t insert_all(cuda::DeviceStore& store, std::span<const Insertion> insertions,
                       Store::Lifetime lifetime) {
  // Before anything is reserved, so that a call that cannot work evicts nothing.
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
  cuda::Transfer transfer;  // destroyed before the reservations, and waits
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
    // Pins that only wait for copies are not a lasting reason to refuse.
    const bool can_wait = store.has_readers() || !filling.empty();
    Store::Reservation room = reserve(!can_wait);
    if (!room.pin && !room.held && can_wait) {
      publish();
      store.reap(true);
      room = reserve(true);
    }
    held += room.held ? 1 : 0;
    if (!room.pin) continue;
    std::byte* body = room.pin.body().data();
    response->write(room.pin.head().data(), body);
    std::byte* device_part =
        in_arena ? store.arena_block(room.pin).data() : body + response->body_size(false);
    filling.emplace_back(&key, std::move(room.pin));
    response->add_device_copies(transfer, device_part, store.place());
  }
  publish();
  return held;
}

}  // namespace servecore::bind
