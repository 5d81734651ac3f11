// What takes the GIL's place in a free-threaded build. With a GIL, all of it compiles to plain
// fields, or to nothing.
//
// Mutable native state is of four kinds. It belongs to one call, or to one thread (PerThread), or
// is written once before other threads can see it, or has a std::mutex. Python is never called
// under a std::mutex or in the initialiser of a static: a thread that waits for either cannot be
// stopped for a garbage collection.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "bind/python/c_api.h"

namespace servecore::bind {

#ifdef Py_GIL_DISABLED

inline constexpr bool kFreeThreaded = true;

// A number that any thread may change. Its operations are sequentially consistent.
using Count = std::atomic<std::int64_t>;

// Keeps other threads from changing a list or dict for a scope. Like the GIL, it is released
// whenever this thread blocks, so it cannot deadlock, and the container may change across any call
// into Python.
class ContainerLock {
 public:
  explicit ContainerLock(PyObject* container) : locks_(!PyTuple_CheckExact(container)) {
    if (locks_) PyCriticalSection_Begin(&section_, container);
  }
  ~ContainerLock() {
    if (locks_) PyCriticalSection_End(&section_);
  }
  ContainerLock(const ContainerLock&) = delete;
  ContainerLock& operator=(const ContainerLock&) = delete;

 private:
  bool locks_;
  PyCriticalSection section_;
};

// An array that grows without moving or locking. Segment n has 2^n elements, and is allocated on
// first use. No two elements share a cache line.
template <class T>
class SegmentedArray {
 public:
  SegmentedArray() = default;
  SegmentedArray(const SegmentedArray&) = delete;
  SegmentedArray& operator=(const SegmentedArray&) = delete;
  ~SegmentedArray() {
    for (auto& segment : segments_) delete[] segment.load();
  }

  // Requires: number > 0.
  T& at(std::uint32_t number) {
    const unsigned level = std::bit_width(number) - 1;
    Padded* segment = segments_[level];
    if (segment == nullptr) [[unlikely]]
      segment = allocate(level);
    return segment[number - (1U << level)].value;
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (unsigned level = 0; level < segments_.size(); ++level) {
      Padded* segment = segments_[level];
      for (Padded& each : std::span(segment, segment == nullptr ? 0 : 1U << level))
        visit(each.value);
    }
  }

 private:
  struct alignas(2 * kGranule) Padded {  // processors fetch lines in pairs
    T value{};
  };

  [[gnu::noinline]] Padded* allocate(unsigned level) {
    auto* made = new Padded[1U << level];
    Padded* found = nullptr;
    if (segments_[level].compare_exchange_strong(found, made)) return made;
    delete[] made;
    return found;
  }

  std::array<std::atomic<Padded*>, 23> segments_{};  // Linux allows 2^22 threads
};

// Gives each thread the lowest positive number that no living thread has.
class ThreadNumber {
 public:
  static std::uint32_t get() { return number_ != 0 ? number_ : take(); }

 private:
  [[gnu::noinline]] static std::uint32_t take() {
    static auto& taken = *new SegmentedArray<std::atomic<bool>>();
    struct AtExit {
      ~AtExit() { taken.at(std::exchange(number_, 0)) = false; }
    };
    std::uint32_t number = 1;
    while (taken.at(number).exchange(true)) ++number;
    thread_local const AtExit at_exit;
    return number_ = number;
  }

  static inline constinit thread_local std::uint32_t number_ = 0;
};

// A T for each thread. When a thread ends, a later one inherits its T unchanged.
template <class T>
class PerThread {
 public:
  T& local() { return values_.at(ThreadNumber::get()); }

  // Other threads may be using theirs, so `visit` must touch only Counts.
  template <class Visit>
  void for_each(Visit visit) {
    values_.for_each(visit);
  }

 private:
  SegmentedArray<T> values_;
};

// Notices when a second thread starts to use an object.
class SharingDetector {
 public:
  // True once, for the first caller that is not the first thread to have called.
  bool became_shared() {
    std::uint32_t first = first_.load(std::memory_order_relaxed);
    if (first == kShared) return false;
    const std::uint32_t thread = ThreadNumber::get();
    if (first == thread || (first == 0 && first_.compare_exchange_strong(first, thread))) {
      return false;
    }
    return first_.exchange(kShared) != kShared;
  }

 private:
  static constexpr std::uint32_t kShared = UINT32_MAX;

  std::atomic<std::uint32_t> first_ = 0;
};

// Stops the interpreter from counting its own references to an object, which would make all the
// threads that use it write to one cache line. Only the garbage collector can then free it.
inline void defer_refcount(py::handle object) {
  PyUnstable_Object_EnableDeferredRefcount(object.ptr());
}

#else

inline constexpr bool kFreeThreaded = false;

using Count = std::int64_t;

struct ContainerLock {
  explicit ContainerLock(PyObject* /*container*/) {}
};

template <class T>
class PerThread {
 public:
  T& local() { return value_; }

  template <class Visit>
  void for_each(Visit visit) {
    visit(value_);
  }

 private:
  T value_{};
};

struct SharingDetector {
  static bool became_shared() { return false; }
};

inline void defer_refcount(py::handle /*object*/) {}

#endif

}  // namespace servecore::bind
