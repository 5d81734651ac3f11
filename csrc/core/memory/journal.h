// An undo log for a shared store. A change to the bookkeeping is a short transaction: each field's
// old value is logged before the field is written, and committing empties the log. If the process
// dies in between, the next holder of the lock rolls the transaction back. So recovery takes the
// same short time in a store of any size, and loses only that one change.
//
// A killed process has executed a prefix of its instructions, so only the compiler has to be kept
// from reordering the writes. Everything here requires the store's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "core/base/atomic.h"

namespace servecore {

// It lies in the region that it logs. All zeros is an empty journal.
class Journal {
 public:
  template <class T>
  void log(const T& field) {
    static_assert(std::is_unsigned_v<T> || std::is_enum_v<T>);
    const std::size_t count = count_;
    if (count == records_.size()) std::abort();  // the longest transaction has under 50 writes
    const std::ptrdiff_t offset =
        reinterpret_cast<const std::byte*>(&field) - reinterpret_cast<const std::byte*>(this);
    records_[count] = {.place = (offset * 16) + static_cast<std::int64_t>(sizeof field),
                       .old = static_cast<std::uint64_t>(field)};
    set_count(count + 1);
  }

  void commit() { set_count(0); }

  // May itself be cut short, and run again.
  void roll_back() {
    for (; count_ > 0; set_count(count_ - 1)) {
      const auto [place, old] = records_[count_ - 1];
      std::byte* field =
          reinterpret_cast<std::byte*>(this) + (place >> 4);  // NOLINT(*-signed-bitwise)
      const auto size = static_cast<std::uint64_t>(place) % 16;
      if (size == 1) restore<std::uint8_t>(field, old);
      if (size == 2) restore<std::uint16_t>(field, old);
      if (size == 4) restore<std::uint32_t>(field, old);
      if (size == 8) restore<std::uint64_t>(field, old);
    }
  }

 private:
  struct Record {
    std::int64_t place;  // the field's offset from this journal times 16, plus the field's size
    std::uint64_t old;
  };

  // Atomic, since readers may be walking the index meanwhile.
  template <class T>
  static void restore(std::byte* field, std::uint64_t old) {
    store(*reinterpret_cast<T*>(field), static_cast<T>(old));
  }

  void set_count(std::size_t count) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    store(count_, count, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }

  std::size_t count_;
  std::array<Record, 63> records_;
};

}  // namespace servecore
