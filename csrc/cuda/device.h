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

// Dropping an event returns it to its Device's pool too.
struct EventDeleter {
  Device* device;
  void operator()(Handle event) const;
};
using Event = std::unique_ptr<void, EventDeleter>;

class Device {
 public:
  enum class Kernel : std::uint8_t { kHashLeaves, kCopyPieces };

  // Makes the device's context current on this thread for a scope. It also relaxes the thread's
  // capture mode, so that our calls do not invalidate a graph that another stream is capturing.
  //
  // A scope relies on those around it, and repeats none of their calls. So no other library's code
  // may run inside one.
  class Current {
   public:
    // Queueing a kernel, an event or a copy of page-locked memory is safe in any capture mode.
    // Waiting, querying and allocating are not.
    enum class Use : std::uint8_t { kAny, kQueueOnly };

    explicit Current(const Device& device, Use use = Use::kAny);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    const Device* outer_;
    int capture_mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the mode to restore
    bool pushed_ = false;
    bool relaxed_ = false;
  };

  // Runs `work` with the device current, and never throws, for use in destructors. If the context
  // cannot be made current, none of our work can still be running in it.
  template <class Work>
  void try_to(Work work) const noexcept {
    try {
      const Current current(*this);
      work();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // Lives as long as the process. Requires: an installed driver.
  static Device& get(int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] Handle context() const { return context_; }
  [[nodiscard]] std::pair<int, int> compute_capability() const;

  [[nodiscard]] bool has_kernels() const { return has_kernels_.load(std::memory_order_acquire); }
  void load_kernels(Bytes cubin);

  // These require that the device is current.
  void launch(Kernel kernel, std::size_t blocks, Handle stream, void** arguments) const;
  Scratch scratch(std::size_t size);
  Event event();

 private:
  friend ScratchDeleter;
  friend EventDeleter;

  explicit Device(int ordinal);

  // Returns false if the context has to be pushed.
  [[nodiscard]] bool is_threads_context() const;

  int ordinal_;
  int id_ = 0;
  Handle context_ = nullptr;
  std::atomic<bool> has_kernels_ = false;
  Handle hash_leaves_ = nullptr;
  Handle copy_pieces_ = nullptr;

  std::mutex mutex_;
  std::vector<std::pair<std::byte*, std::size_t>> idle_scratch_;
  std::vector<Handle> idle_events_;
};

// The stream that orders the work on a device tensor.
struct Stream {
  Device* device = nullptr;  // null for a host tensor
  Handle handle = nullptr;
  bool synchronous = false;  // we must wait for it: the tensor's library does not use it

  bool operator==(const Stream&) const = default;

  // Whether the handle is CU_STREAM_PER_THREAD, which names another stream in each thread.
  [[nodiscard]] bool is_per_thread() const { return reinterpret_cast<std::uintptr_t>(handle) == 2; }

  // Throws if a graph is being captured. Requires: the device is current.
  void refuse_capture() const;
};

}  // namespace servecore::cuda
