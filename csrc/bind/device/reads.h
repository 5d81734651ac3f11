// Reads the entries that contain device tensors.
#pragma once

#include <span>
#include <vector>

#include "bind/codec/decoder.h"
#include "bind/codec/encoder.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// Collects the asynchronous copies out of entries, and keeps those entries pinned until the copies
// have finished.
class DeviceReads {
 public:
  explicit DeviceReads(cuda::DeviceStore& store) : store_(&store) {}

  // Returns the entry in a form that Decoder takes. Call keep() or wait() before releasing the pin.
  Encoded open(const Pin& pin);

  // The same for a flat encoding. `in_place` gives the device tensors of a response that is not
  // stored yet.
  Encoded open(Bytes flat, std::span<const DeviceBuffer> in_place = {});

  // Pins the entry again, until its copies have finished. If no pin is free, waits for the copies
  // instead.
  void keep(const Pin& pin);

  // Issues the copies without waiting. The store releases the pins once the copies have finished.
  void finish();

  void wait();

 private:
  cuda::DeviceStore* store_;
  std::vector<Pin> pins_;
  DeviceSource source_;  // declared last, so that it waits for the copies before pins_ is freed
};

}  // namespace servecore::bind
