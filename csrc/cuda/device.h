// One GPU, through the primary context that PyTorch, CuPy and JAX also use. Safe from any thread.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/base/bytes.h"
#include "cuda/driver.h"

namespace servecore::cuda {

class Device;

// Page-locked host memory that kernels can address. Dropping it returns it to its Device's pool, so
// keep it until the work that uses it has finished.
struct ScratchDeleter {
  Device* device;
  std::size_t size;
  void operator()(std::byte* memory) const;
};
using Scratch = std::unique_ptr<std::byte, ScratchDeleter>;

class Device {
 public:
  enum class Kernel : std::uint8_t { kHashLeaves, kCopyPieces };

  // Makes the device's context current on this thread for a scope. It also relaxes the thread's
  // capture mode, so that our calls do not invalidate a graph that another stream is capturing.
  class Current {
   public:
    explicit Current(const Device& device);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    int capture_mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the mode to restore
    bool relaxed_ = false;
  };

  // Lives as long as the process. Requires: an installed driver.
  static Device& get(int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] std::pair<int, int> compute_capability() const;

  [[nodiscard]] bool has_kernels() const { return has_kernels_.load(std::memory_order_acquire); }
  void load_kernels(Bytes cubin);

  // These require that the device is current.
  void launch(Kernel kernel, std::size_t blocks, Handle stream, void** arguments) const;
  Scratch scratch(std::size_t size);

 private:
  friend ScratchDeleter;

  explicit Device(int ordinal);

  int ordinal_;
  int id_ = 0;
  Handle context_ = nullptr;
  std::atomic<bool> has_kernels_ = false;
  Handle hash_leaves_ = nullptr;
  Handle copy_pieces_ = nullptr;

  std::mutex mutex_;
  std::vector<std::pair<std::byte*, std::size_t>> idle_scratch_;
};

// The stream that orders the work on a device tensor.
struct Stream {
  Device* device = nullptr;  // null for a host tensor
  Handle handle = nullptr;
  bool synchronous = false;  // we must wait for it: the tensor's library does not use it

  bool operator==(const Stream&) const = default;

  // Throws if a graph is being captured. Requires: the device is current.
  void refuse_capture() const;
};

}  // namespace servecore::cuda
