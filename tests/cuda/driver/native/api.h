// The driver's entry points, each as strict as its documentation allows.
#pragma once

#include <unistd.h>

#include "kernels.h"
#include "state.h"

enum Traits : unsigned {
  kPlain = 0,
  kNeedsContext = 1,
  kBreaksCapture = 2,  // prohibited, on any stream, while a graph is captured in the global mode
  kActsIfFailed = 4,   // a wait or release: it takes effect even if it reports a failure
  kAllocates = kNeedsContext | kBreaksCapture,
  kReleases = kAllocates | kActsIfFailed,
};

inline constexpr Address kFirstContext = 0x100, kFirstModule = 0x200, kFirstFunction = 0x300;
inline constexpr Address kForeignContext = kFirstContext + kDevices;  // as from cuCtxCreate
inline constexpr unsigned kPortableAndMapped = 3;
inline constexpr int kRelaxedCapture = 2;
inline constexpr int kMajors[kDevices] = {8, 9}, kMinors[kDevices] = {6, 0};

inline thread_local std::vector<int> contexts;
inline thread_local int capture_mode = 0;

inline void check_traits(unsigned traits) {
  require(state.initialized_in == getpid(), kNotInitialized, "precedes cuInit, or follows a fork");
  require(!(traits & kNeedsContext) || !contexts.empty(), kInvalidContext, "has no context");
  if (!(traits & kBreaksCapture) || capture_mode == kRelaxedCapture) return;
  for (const auto& [handle, stream] : state.streams) {
    require(!stream.capturing, kCaptureUnsupported, "invalidates a graph that is being captured");
  }
}

inline Result call(const char* name, unsigned traits, const std::function<Result()>& body) {
  const std::lock_guard lock(state.mutex);
  ++state.counts[name];
  const bool fails = --state.calls_until_failure[name] == 0;
  try {
    if (state.initialized_in != 0 || std::strcmp(name, "cuInit") != 0) check_traits(traits);
    if (!fails) return body();
    ++state.counts["injected failures"];
    if (traits & kActsIfFailed) body();
    return kUnknown;
  } catch (const Misuse& misuse) {
    state.report(name, misuse.what);
    return misuse.result;
  }
}

template <class T, class Value>
Result give(T* out, Value value) {
  *out = value;
  return kSuccess;
}

inline Result count(const char* name, long change) {
  state.counts[name] += change;
  return kSuccess;
}

inline bool is_device(Address number) { return number < kDevices; }
inline bool is_context(Address handle) {
  return is_device(handle - kFirstContext) || handle == kForeignContext;
}
inline Stream& current(Address stream) {
  require(is_device(contexts.back()), kInvalidContext, "is made in a foreign context");
  return state.stream(stream, contexts.back());
}

inline Result queue_copy(const char* name, Address to, Address from, std::size_t size,
                         Address stream) {
  const Range target = state.memory.find(to, size), source = state.memory.find(from, size);
  Stream& queue = current(stream);
  state.enqueue(queue, name, [=] {
    require(state.memory.find(to, size).serial == target.serial &&
                state.memory.find(from, size).serial == source.serial,
            kIllegalAddress, "outlived its memory");
    std::memcpy(reinterpret_cast<void*>(target.backing), reinterpret_cast<void*>(source.backing),
                size);
  });
  if (target.device < 0 && source.device < 0) state.finish(queue, queue.end());
  if (target.serial == 0 || source.serial == 0) count("pageable copies", 1);
  if (target.device < 0) return count("bytes to host", size);
  return count(source.device < 0 ? "bytes from host" : "bytes within devices", size);
}

extern "C" {

Result cuInit(unsigned flags) {
  return call(__func__, kPlain, [&] {
    require(flags == 0, kInvalidValue, "takes no flags");
    return give(&state.initialized_in, getpid());
  });
}

Result cuGetErrorName(int result, const char** name) {
  switch (result) {
    case kOutOfMemory: return give(name, "CUDA_ERROR_OUT_OF_MEMORY");
    case kInvalidDevice: return give(name, "CUDA_ERROR_INVALID_DEVICE");
    case kUnknown: return give(name, "CUDA_ERROR_UNKNOWN");
    default: *name = nullptr; return kInvalidValue;
  }
}

Result cuDeviceGetCount(int* devices) {
  return call(__func__, kPlain, [&] { return give(devices, kDevices); });
}

Result cuDeviceGet(int* device, int ordinal) {
  return call(__func__, kPlain,
              [&] { return is_device(ordinal) ? give(device, ordinal) : kInvalidDevice; });
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return call(__func__, kPlain, [&] {
    require(is_device(device), kInvalidDevice, "was given an unknown device");
    require(attribute == 75 || attribute == 76, kInvalidValue, "asks for an unknown attribute");
    return give(value, attribute == 75 ? kMajors[device] : kMinors[device]);
  });
}

Result cuDevicePrimaryCtxRetain(Address* context, int device) {
  return call(__func__, kPlain, [&] {
    require(is_device(device), kInvalidDevice, "was given an unknown device");
    return give(context, kFirstContext + device);
  });
}

Result cuCtxGetCurrent(Address* context) {
  return call(__func__, kPlain, [&] {
    return give(context, contexts.empty() ? 0 : kFirstContext + contexts.back());
  });
}

// Replaces the top of the thread's stack of contexts.
Result cuCtxSetCurrent(Address context) {
  return call(__func__, kPlain, [&] {
    require(context == 0 || is_context(context), kInvalidContext, "was given an unknown context");
    if (!contexts.empty()) contexts.pop_back();
    if (context != 0) contexts.push_back(static_cast<int>(context - kFirstContext));
    return kSuccess;
  });
}

Result cuCtxPushCurrent(Address context) {
  return call(__func__, kPlain, [&] {
    require(is_context(context), kInvalidContext, "was given an unknown context");
    contexts.push_back(static_cast<int>(context - kFirstContext));
    return count("live contexts", 1);
  });
}

Result cuCtxPopCurrent(Address* context) {
  return call(__func__, kNeedsContext | kActsIfFailed, [&] {
    if (context != nullptr) *context = kFirstContext + contexts.back();
    contexts.pop_back();
    return count("live contexts", -1);
  });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, kActsIfFailed, [&] {
    std::swap(*mode, capture_mode);
    return kSuccess;
  });
}

// In this fake driver, a module's image is just the name of its architecture.
Result cuModuleLoadData(Address* module, const char* image) {
  return call(__func__, kAllocates, [&] {
    const int device = contexts.back();
    require(image == "sm_" + std::to_string((kMajors[device] * 10) + kMinors[device]),
            kNoBinaryForGpu, "was given code for another device");
    return give(module, kFirstModule + device);
  });
}

Result cuModuleGetFunction(Address* function, Address module, const char* name) {
  return call(__func__, kNeedsContext, [&] {
    require(module == kFirstModule + contexts.back(), kInvalidHandle, "has the wrong module");
    for (std::size_t index = 0; index < kKernels.size(); ++index) {
      if (std::strcmp(name, kKernels[index].name) != 0) continue;
      return give(function, kFirstFunction + (contexts.back() * kKernels.size()) + index);
    }
    return kNotFound;
  });
}

Result cuLaunchKernel(Address function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Address stream, void** arguments, void** extra) {
  return call(__func__, kNeedsContext, [&] {
    const Address index = function - kFirstFunction - (contexts.back() * kKernels.size());
    require(index < kKernels.size(), kInvalidHandle, "was given another context's function");
    require(blocks > 0 && grid_y == 1 && grid_z == 1, kInvalidValue, "has the wrong grid");
    require(threads == 256 && block_y == 1 && block_z == 1, kInvalidValue, "has the wrong block");
    require(shared_bytes == 0 && extra == nullptr, kInvalidValue, "has needless options");
    const Kernel& kernel = kKernels[index];
    state.enqueue(current(stream), kernel.name, kernel.bind(contexts.back(), blocks, arguments));
    return count(kernel.name, 1);
  });
}

Result cuMemAlloc(Address* address, std::size_t size) {
  return call(__func__, kAllocates, [&] {
    require(size > 0, kInvalidValue, "asks for no bytes");
    if (state.counts["live device bytes"] + static_cast<long>(size) > state.memory_limit) {
      return kOutOfMemory;
    }
    *address = state.allocate(Kind::kDevice, contexts.back(), size);
    return count("live device bytes", size);
  });
}

// The real cuMemFree may wait for the device, but does not promise to. This one does not wait.
Result cuMemFree(Address address) {
  return call(__func__, kReleases,
              [&] { return count("live device bytes", -state.release(Kind::kDevice, address)); });
}

Result cuMemHostAlloc(Address* address, std::size_t size, unsigned flags) {
  return call(__func__, kAllocates, [&] {
    require(size > 0 && flags == kPortableAndMapped, kInvalidValue, "has the wrong size or flags");
    *address = state.allocate(Kind::kPinned, -1, size);
    return count("live pinned bytes", size);
  });
}

Result cuMemHostRegister(Address start, std::size_t size, unsigned flags) {
  return call(__func__, kAllocates, [&] {
    require(size > 0 && flags == kPortableAndMapped, kInvalidValue, "has the wrong size or flags");
    require(!state.memory.overlaps(start, size), kAlreadyRegistered, "overlaps locked memory");
    const Address alias = state.aliases_registered ? state.memory.new_device_address(size) : start;
    state.memory.add(start, {Kind::kRegistered, -1, size, start, alias});
    if (alias != start) state.memory.add(alias, {Kind::kAlias, -1, size, start, alias});
    return count("live registered bytes", size);
  });
}

Result cuMemHostUnregister(Address start) {
  return call(__func__, kReleases, [&] {
    const Range range = state.memory.remove(start, Kind::kRegistered);
    if (range.on_device != start) state.memory.remove(range.on_device, Kind::kAlias);
    require(msync(reinterpret_cast<void*>(start / 4096 * 4096), 1, MS_ASYNC) == 0, kNotRegistered,
            "comes after the memory was unmapped");
    return count("live registered bytes", -range.size);
  });
}

Result cuMemHostGetDevicePointer(Address* on_device, Address host, unsigned flags) {
  return call(__func__, kNeedsContext, [&] {
    const Range range = state.memory.find(host, 1);
    require(flags == 0 && range.serial != 0 && range.device < 0, kInvalidValue,
            "was given memory that is not page-locked");
    return give(on_device, range.on_device);
  });
}

// CUDA says only that a copy to or from pageable memory "might be synchronous", so such a copy is
// queued like any other. Only a copy from host to host is guaranteed to be synchronous.
//
// The devices have no peer access, and arrays are as from cuMemMap, like PyTorch's expandable
// segments. Between devices, only cuMemcpyPeerAsync reaches those.
Result cuMemcpyAsync(Address to, Address from, std::size_t size, Address stream) {
  return call(__func__, kNeedsContext, [&] {
    if (size == 0) return kSuccess;
    const Range target = state.memory.find(to, size), source = state.memory.find(from, size);
    require(target.device < 0 || source.device < 0 || target.device == source.device ||
                (target.kind != Kind::kArray && source.kind != Kind::kArray),
            kInvalidValue, "cannot reach another device's mapped memory");
    return queue_copy("cuMemcpyAsync", to, from, size, stream);
  });
}

Result cuMemcpyPeerAsync(Address to, Address to_context, Address from, Address from_context,
                         std::size_t size, Address stream) {
  return call(__func__, kAllocates, [&] {
    require(to_context == kFirstContext + state.memory.find(to, size).device &&
                from_context == kFirstContext + state.memory.find(from, size).device,
            kInvalidValue, "was given a context that does not own the memory");
    return queue_copy("cuMemcpyPeerAsync", to, from, size, stream);
  });
}

Result cuStreamIsCapturing(Address stream, int* status) {
  return call(__func__, kNeedsContext, [&] { return give(status, current(stream).capturing); });
}

Result cuStreamSynchronize(Address stream) {
  return call(__func__, kReleases, [&] {
    require(!current(stream).capturing, kCaptureUnsupported, "waits for a capturing stream");
    state.finish(current(stream), current(stream).end());
    return kSuccess;
  });
}

Result cuEventCreate(Address* event, unsigned flags) {
  return call(__func__, kNeedsContext, [&] {
    require(flags < 4, kInvalidValue, "has the wrong flags");
    *event = state.next_handle++;
    state.events.emplace(*event, Event{contexts.back()});
    return count("live events", 1);
  });
}

Result cuEventRecord(Address handle, Address stream) {
  return call(__func__, kNeedsContext, [&] {
    Event& event = state.event(handle);
    require(event.device == contexts.back(), kInvalidHandle, "was given another context's event");
    state.enqueue(current(stream), "cuEventRecord", [] {});
    return give(&event, Event{event.device, &current(stream), current(stream).end()});
  });
}

Result cuEventQuery(Address handle) {
  return call(__func__, kBreaksCapture, [&] {
    const Event& event = state.event(handle);
    return event.stream != nullptr && event.stream->finished < event.position ? kNotReady
                                                                              : kSuccess;
  });
}

Result cuEventSynchronize(Address handle) {
  return call(__func__, kReleases, [&] {
    const Event event = state.event(handle);
    if (event.stream != nullptr) state.finish(*event.stream, event.position);
    return kSuccess;
  });
}

}  // extern "C"
