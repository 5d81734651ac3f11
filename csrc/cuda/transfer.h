// Copies to and from device tensors, each on its tensor's stream.
//
// Copies are collected and then issued together, so that many small ones can be one kernel launch.
// Their memory must stay valid until wait() returns, the fence has passed, or the Transfer is
// destroyed. The destructor waits for the copies that were issued.
#pragma once

#include <vector>

#include "cuda/device.h"

namespace servecore::cuda {

// Every copy has a device tensor at one end. This says where the other end is: a device's ordinal,
// or one of the two constants.
using Location = int;
inline constexpr Location kPageableHost = -2;
inline constexpr Location kMappedHost = -1;

// Marks the end of a Transfer's copies. Its destructor waits for them.
class Fence {
 public:
  Fence() = default;
  Fence(Fence&&) = default;
  Fence& operator=(Fence&&) = delete;
  ~Fence();

  // Whether the copies have finished. Also true after a device fault, since nothing more will run.
  [[nodiscard]] bool passed() const;
  void wait() const;

 private:
  friend class Transfer;

  std::vector<std::pair<Device*, Handle>> events_;
  std::vector<Scratch> scratch_;
};

class Transfer {
 public:
  Transfer() = default;
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    if (!streams_.empty()) wait_for_issued();
  }

  [[nodiscard]] bool empty() const { return streams_.empty(); }

  // Adds a copy on the tensor's stream. `location` is where the copy's other end is.
  void add(const Stream& stream, std::byte* to, Bytes from, Location location);

  // Makes the next launch() wait for `source` first, because it may still be writing the data to
  // copy.
  void wait_for(const Stream& source);

  // Issues the copies that were added. Waits only for synchronous streams, and for those passed to
  // wait_for().
  void launch();

  // Both call launch() first, and leave the Transfer empty.
  void wait();
  Fence fence();

 private:
  struct Piece {  // the layout of Piece in kernels.cu
    std::byte* to;
    const std::byte* from;
    std::uint64_t size;
  };

  struct StreamCopies {
    Stream stream;
    std::vector<Piece> pieces;
    bool kernel_can_reach = true;
    bool issued = false;
  };

  void issue(StreamCopies& copies);
  void wait_for_issued();

  std::vector<StreamCopies> streams_;
  std::vector<Stream> awaited_;
  std::vector<Scratch> scratch_;
};

}  // namespace servecore::cuda
