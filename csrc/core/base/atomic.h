// Atomic access to plain fields. Most of the store is written under its lock and must stay
// trivially copyable, but some fields are also read or counted without the lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

namespace servecore {

template <class T>
T load(const T& field, std::memory_order order = std::memory_order_seq_cst) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): atomic_ref<const T> is not in C++20
  return std::atomic_ref(const_cast<T&>(field)).load(order);
}

template <class T>
void store(T& field, std::type_identity_t<T> value,
           std::memory_order order = std::memory_order_seq_cst) {
  std::atomic_ref(field).store(value, order);
}

// Counters wrap, so adding -n subtracts n.
inline void add_atomically(std::uint64_t& counter, std::uint64_t amount) {
  std::atomic_ref(counter).fetch_add(amount);
}

}  // namespace servecore
