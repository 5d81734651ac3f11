// Stores responses that contain device tensors.
#pragma once

#include <span>

#include "bind/codec/encoder.h"
#include "cuda/device_store.h"

namespace servecore::bind {

struct Insertion {
  Key key;
  const ResponseEncoder* response;
};

// Copies the responses into the store, waits for all the copies together, and then publishes them.
// Returns how many of the keys now have a response. Does not need the GIL.
std::size_t insert_all(cuda::DeviceStore& store, std::span<const Insertion> insertions,
                       Store::Lifetime lifetime);

}  // namespace servecore::bind
