// All the state of the fake driver, under one lock.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "memory.h"

inline constexpr int kDevices = 2;

// As DEADLINE in tests/support/waiting.py: only a hang should reach it.
inline constexpr std::chrono::seconds kDeadline{60};

// No stream is ordered after any other, as with CU_STREAM_NON_BLOCKING.
struct Stream {
  struct Work {
    const char* name;
    std::function<void()> run;
  };

  int device = 0;
  std::deque<Work> queue;
  std::uint64_t finished = 0;
  bool capturing = false;
  bool stalled = false;  // waiting for the stream blocks until this is cleared

  std::uint64_t end() const { return finished + queue.size(); }
};

struct Event {
  int device;
  Stream* stream = nullptr;
  std::uint64_t position = 0;
};

struct State {
  std::mutex mutex;
  std::condition_variable_any resumed;
  Memory memory;
  std::map<Address, Stream> streams;  // a default stream's key is its device's ordinal
  std::map<Address, Event> events;
  std::map<std::string, long> counts;
  std::map<std::string, long> calls_until_failure;
  std::string misuses;
  Address next_handle = 0x1000;
  long memory_limit = 1L << 30U;
  bool aliases_registered = false;  // gives registered memory a device address of its own
  int initialized_in = 0;           // the id of the process that called cuInit

  State() {
    for (int device = 0; device < kDevices; ++device) streams[device].device = device;
  }

  void report(const char* name, const char* what) {
    misuses.append(name).append(" ").append(what).append("\n");
  }

  Stream& stream(Address handle, int device) {
    if (handle <= 1) return streams[device];  // null, or CU_STREAM_LEGACY
    const auto found = streams.find(handle);
    require(found != streams.end(), kInvalidHandle, "was given an unknown stream");
    require(found->second.device == device, kInvalidHandle, "was given another context's stream");
    return found->second;
  }

  Event& event(Address handle) {
    const auto found = events.find(handle);
    require(found != events.end(), kInvalidHandle, "was given an unknown event");
    return found->second;
  }

  void enqueue(Stream& stream, const char* name, std::function<void()> run) {
    require(!stream.capturing, kCaptureUnsupported, "adds work to a graph that is being captured");
    stream.queue.push_back({name, std::move(run)});
  }

  // Runs a stream's work up to `position`, and no further. Unlocks while the stream is stalled.
  void finish(Stream& stream, std::uint64_t position) {
    const auto ready = [&] { return !stream.stalled || stream.finished >= position; };
    ++counts["waiters"];
    if (!resumed.wait_for(mutex, kDeadline, ready)) {
      stream.stalled = false;
      report("a wait", "kept every other thread from running");
    }
    --counts["waiters"];
    for (; stream.finished < position; ++stream.finished, stream.queue.pop_front()) {
      try {
        stream.queue.front().run();
      } catch (const Misuse& misuse) {
        report(stream.queue.front().name, misuse.what);
      }
    }
  }

  Address allocate(Kind kind, int device, std::size_t size) {
    void* bytes = std::aligned_alloc(256, (size + 255) / 256 * 256);
    std::memset(bytes, 0xCD, size);
    const auto backing = reinterpret_cast<Address>(bytes);
    const Address start = device < 0 ? backing : memory.new_device_address(size);
    return memory.add(start, {kind, device, size, backing, start});
  }

  std::size_t release(Kind kind, Address start) {
    const Range range = memory.remove(start, kind);
    std::free(reinterpret_cast<void*>(range.backing));
    return range.size;
  }
};

// Never destroyed, because a cache may be closed while the process exits.
inline State& state = *new State;
