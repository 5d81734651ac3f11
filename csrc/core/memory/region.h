// The single memory mapping that holds a whole cache. It contains no pointers. Its parts refer to
// each other by offset (Ref), so processes can map it at different addresses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/bytes.h"
#include "core/memory/journal.h"

namespace servecore {

// The unit of allocation and alignment: one cache line.
inline constexpr std::size_t kGranule = 64;

// An offset into the region, in granules. The header is at offset zero, so zero also means "none".
using Ref = std::uint32_t;
inline constexpr Ref kNone = 0;

constexpr std::size_t granules_for(std::size_t bytes) { return (bytes + kGranule - 1) / kGranule; }
constexpr std::size_t align_up(std::size_t bytes) { return granules_for(bytes) * kGranule; }

// The region as this process sees it. It turns a Ref into a reference, and makes every write to the
// bookkeeping, so that a shared store's journal can undo it.
class Base {
 public:
  explicit Base(std::byte* address, Journal* journal = nullptr)
      : address_(address), journal_(journal) {}

  template <class T>
  [[nodiscard]] T& at(Ref ref) const {
    return *reinterpret_cast<T*>(address_ + (std::size_t{ref} * kGranule));
  }

  // These require the store's lock. set() and add() are part of the current transaction.
  template <class T>
  void set(T& field, std::type_identity_t<T> value,
           std::memory_order order = std::memory_order_relaxed) const {
    if (journal_ != nullptr) journal_->log(field);
    store(field, value, order);
  }
  template <class T>
  void add(T& field, std::int64_t amount) const {
    set(field, static_cast<T>(field + amount));
  }
  void commit() const {
    if (journal_ != nullptr) journal_->commit();
  }

 private:
  std::byte* address_;
  Journal* journal_;  // null in a private store, which dies with its process
};

// Zero-filled memory whose pages become resident as they are first written.
class Region {
 public:
  // Throws std::system_error if the kernel refuses the mapping.
  explicit Region(std::size_t bytes);
  // Maps the start of a file, shared with other processes that map it. Keeps a duplicate of `fd`.
  Region(std::size_t bytes, int fd);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  [[nodiscard]] Base base() const { return Base(address_); }
  [[nodiscard]] std::byte* data() const { return address_; }
  [[nodiscard]] int fd() const { return fd_; }  // -1 if the region is private
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* address_;
  std::size_t size_;
  int fd_ = -1;
};

}  // namespace servecore
