// Reading and writing the entries that have device tensors.
#pragma once

#include <span>
#include <vector>

#include "bind/codec/decoder.h"
#include "bind/codec/encoder.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// The copies out of some entries, and the pins that keep those entries until the copies are done.
class DeviceReads {
 public:
  explicit DeviceReads(cuda::DeviceStore& store) : store_(&store) {}

  // What to decode. Call keep() or wait() before the pin is released.
  Encoded open(const Pin& pin);

  // The same for flat bytes, and for a response that was never stored.
  Encoded open(Bytes flat, std::span<const DeviceBuffer> in_place = {});

  // Holds the entry for as long as its copies take. Waits for them if there is no pin to spare.
  void keep(const Pin& pin);

  // Issues the copies, and leaves the pins with the store. Does not wait.
  void finish();

  void wait();

 private:
  cuda::DeviceStore* store_;
  std::vector<Pin> pins_;
  DeviceSource source_;  // its transfer is destroyed before the pins, and waits
};

}  // namespace servecore::bind
