// Records a sample of a store's requests, from every process that shares it, while it lives.
//
// The ring is a pinned block of the store's own heap. So it is inside the store's size, and if the
// recorder dies, freeing that block ends the recording.
#pragma once

#include <vector>

#include "core/store.h"
#include "core/store/trace_ring.h"

namespace servecore {

// One thread at a time may use it.
class Recording {
 public:
  // Throws std::invalid_argument if the store has a recording or has no room, and LockTimeout.
  explicit Recording(Store& store);

  struct Taken {
    std::vector<TraceRecord> records;  // since the last call
    TraceRing::Totals totals;          // from the start, up to the last of those
  };

  // From now on, one key in 2^sample_shift is sampled.
  Taken take(unsigned sample_shift);

  void stop();

  // Gives up this process's hold on the ring. Nothing else may be called afterwards. Without
  // stop(), the recording goes on while a parent or a forked child has a hold.
  void close() { pin_ = {}; }

 private:
  [[nodiscard]] TraceRing ring() const { return TraceRing(*pin_.entry_); }

  Store* store_;
  Pin pin_;
};

}  // namespace servecore
