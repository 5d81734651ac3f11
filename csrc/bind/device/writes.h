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

// Stores a few responses with one wait for all their copies, and only then publishes them. Returns
// how many are now held. Needs no GIL.
std::size_t insert_all(cuda::DeviceStore& store, std::span<const Insertion> insertions,
                       Store::Lifetime lifetime);

}  // namespace servecore::bind
