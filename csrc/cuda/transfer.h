// Copies to and from device tensors, each on its tensor's stream.
//
// Copies are collected and then issued together, so that many small ones can be one launch. The
// memory that they use must stay in place until wait() returns, the fence has passed, or the
// Transfer is destroyed, which waits for whatever was issued.
#pragma once

#include <vector>

#include "cuda/device.h"

namespace servecore::cuda {

// What the end of a copy that is not the tensor is: a device's ordinal, or one of these.
using Place = int;
inline constexpr Place kPageableHost = -2;
inline constexpr Place kMappedHost = -1;

// Marks the end of a Transfer's work. Destroying it waits for that.
class Fence {
 public:
  Fence() = default;
  Fence(Fence&&) = default;
  Fence& operator=(Fence&&) = delete;
  ~Fence();

  // True also after a fault, since nothing more will then run.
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
    if (!lanes_.empty()) abandon();
  }

  [[nodiscard]] bool empty() const { return lanes_.empty(); }

  // `place` is where the end that is not the stream's tensor lies.
  void add(const Stream& stream, std::byte* to, Bytes from, Place place);

  // The copies that are issued next read what this other stream may still be writing.
  void follow(const Stream& source);

  // Issues what was added, and waits only for synchronous streams and those that it follows.
  void launch();

  // These launch too, and leave the transfer empty.
  void wait();
  Fence fence();

 private:
  struct Piece {  // as the kernel reads it
    std::byte* to;
    const std::byte* from;
    std::uint64_t size;
  };

  struct Lane {
    Stream stream;
    std::vector<Piece> pieces;
    bool kernel_can_reach = true;
    bool issued = false;
  };

  void issue(Lane& lane);
  void abandon();

  std::vector<Lane> lanes_;
  std::vector<Stream> followed_;
  std::vector<Scratch> scratch_;
};

}  // namespace servecore::cuda
