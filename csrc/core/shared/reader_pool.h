// The Readers that this process owns. A thread borrows one for the length of a lookup and its copy,
// so a process needs only as many as it has lookups in progress at once. A thread goes back to the
// one that it had last, which keeps its uses in order and the Reader in its CPU's cache.
//
// In a shared store, a process owns a Reader by holding its byte in ProcessLocks. Nothing here
// needs the store's lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/shared/process_locks.h"
#include "core/store/readers.h"

namespace servecore {

class ReaderPool {
 public:
  class alignas(kGranule) Handle {
   public:
    [[nodiscard]] Reader& reader() const { return *reader_; }

    void give_back() {
      reader_->clear_hazards();
      thread_.store(nullptr, std::memory_order_release);
    }

   private:
    friend class ReaderPool;

    bool try_borrow(const void* thread) {
      const void* nobody = nullptr;
      return thread_.compare_exchange_strong(nobody, thread, std::memory_order_acquire);
    }

    std::atomic<const void*> thread_ = nullptr;  // the address of the borrower's `usual_`
    Reader* reader_ = nullptr;
  };

  // `locks` is null for a private store.
  ReaderPool(const ReaderTable& table, ProcessLocks* locks);

  // Null if the thread's usual Reader is busy, or does not exist yet.
  Handle* borrow_usual() {
    const std::uint8_t& usual = usual_[tag_];
    if (usual >= count_.load(std::memory_order_acquire)) return nullptr;
    Handle& handle = (*handles_)[usual];
    return handle.try_borrow(&usual) ? &handle : nullptr;
  }

  // Borrows any Reader, and makes it the thread's usual one. Null if none can be had.
  Handle* borrow_any();

  // Clears the hazard pointers of processes that died during a lookup.
  void clear_dead_hazards();

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  void after_fork_in_child();

 private:
  using Handles = std::array<Handle, 128>;

  // The handle that this thread last had, in the pool with each tag.
  static inline constinit thread_local std::array<std::uint8_t, 16> usual_{};

  const ReaderTable* table_;
  ProcessLocks* locks_;
  std::size_t tag_;  // pools that share a tag are only slower
  std::unique_ptr<Handles> handles_ = std::make_unique<Handles>();
  std::atomic<std::uint32_t> count_ = 0;  // of the handles that have a Reader

  std::mutex mutex_;  // held to add a handle
  std::vector<std::unique_ptr<Handles>> inherited_;
};

}  // namespace servecore
