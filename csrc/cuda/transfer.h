// Copies to and from device tensors, each on its tensor's stream.
//
// Copies are collected and then issued together, so that many small ones can be one kernel launch.
// Their memory must stay valid until wait() returns, the fence has passed, or the Transfer is
// destroyed. The destructor waits for the copies that were issued.
//
// The driver never sees pageable memory. Those copies are staged through page-locked scratch: the
// CPU fills it when they are issued, or empties it after the wait.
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
  [[nodiscard]] bool passed();
  void wait() const;

  // Fences on the same streams pass in the order in which they were made.
  [[nodiscard]] bool has_streams_of(const Fence& other) const;

  [[nodiscard]] bool empty() const { return marks_.empty(); }
  [[nodiscard]] const Device& device() const { return *marks_.front().stream.device; }
  [[nodiscard]] std::size_t scratch_bytes() const;

 private:
  friend class Transfer;

  struct Mark {
    Stream stream;  // only compared, since its owner may have destroyed it
    Event event;
  };

  std::vector<Mark> marks_;
  std::vector<Scratch> scratch_;
  bool passed_ = false;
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

  // These add a copy into or out of a tensor, on its stream. The location is the other end's.
  void write_tensor(const Stream& stream, std::byte* to, Bytes from, Location source);
  void read_tensor(const Stream& stream, std::byte* to, Bytes from, Location target);

  // Makes the next launch() wait for `source` first, because it may still be writing the data to
  // copy.
  void wait_for(const Stream& source);

  // Issues the copies that were added. Waits only for synchronous streams, for those passed to
  // wait_for(), and for a stream that has used up its share of scratch.
  void launch();

  // Both call launch() first, and leave the Transfer empty. fence() requires that no copy was to
  // pageable memory.
  void wait();
  Fence fence();

 private:
  struct Piece {  // the layout of Piece in kernels.cu
    std::byte* to;
    const std::byte* from;
    std::uint64_t size;
  };

  struct Copy {
    Piece piece;
    Location target;
    Location source;

    [[nodiscard]] bool is_pageable() const {
      return target == kPageableHost || source == kPageableHost;
    }
    [[nodiscard]] bool is_between_devices() const {
      return target >= 0 && source >= 0 && target != source;
    }
  };

  struct StreamCopies {
    Stream stream;
    std::vector<Copy> added{};
    bool is_pending = false;
    // What the pending copies use, and what the CPU must copy out of it once they have finished.
    std::vector<Scratch> scratch{};
    std::vector<Piece> staged_reads{};

    void issue();
    void stage(std::span<Copy> batch, std::size_t bytes);
    void enqueue(std::span<const Copy> batch);
    void settle();
  };

  void add(const Stream& stream, const Copy& copy);
  void wait_for_sources();
  void wait_for_issued();

  std::vector<StreamCopies> streams_;
  std::vector<Stream> awaited_;
};

}  // namespace servecore::cuda
