// What the fake CuPy needs: a stream-ordered allocator, two kernels and a capsule's destructor.
#pragma once

#include "state.h"

extern "C" {

// From the interpreter that loads us.
void* PyCapsule_GetContext(void* capsule);
void Py_DecRef(void* object);

// A capsule's context is the Python object that keeps its DLPack record and array alive. These
// capsules only lend the record, and must not be consumed.
void destroy_capsule(void* capsule) { Py_DecRef(PyCapsule_GetContext(capsule)); }

Address allocate_array(long device, std::size_t size) {
  const std::lock_guard lock(state.mutex);
  ++state.counts["live arrays"];
  return state.allocate(Kind::kArray, device, size);
}

// As in a caching allocator, only work queued on the array's own stream may still use it.
void free_array(Address handle, long device, Address start) {
  const std::lock_guard lock(state.mutex);
  --state.counts["live arrays"];
  const auto release = [=] { state.release(Kind::kArray, start); };
  Stream& stream = state.stream(handle, device);
  if (stream.queue.empty()) return release();
  stream.queue.push_back({"an array's release", release});
}

void queue_write(Address handle, long device, Address to, const char* from, std::size_t size) {
  const std::lock_guard lock(state.mutex);
  const auto write = [=, bytes = std::string(from, size)] {
    std::memcpy(state.memory.for_kernel(device, to, size), bytes.data(), size);
  };
  state.stream(handle, device).queue.push_back({"a write", write});
}

void queue_gather(Address handle, long device, Address to, Address from, const long* indices,
                  std::size_t count, std::size_t width) {
  const std::lock_guard lock(state.mutex);
  const auto gather = [=, chosen = std::vector(indices, indices + count)] {
    auto* out = static_cast<char*>(state.memory.for_kernel(device, to, count * width));
    const auto* in = static_cast<char*>(state.memory.for_kernel(device, from, width));
    for (std::size_t i = 0; i < count; ++i) {
      std::memcpy(out + (i * width), in + (chosen[i] * width), width);
    }
  };
  state.stream(handle, device).queue.push_back({"a gather", gather});
}

void read_array(void* to, Address from, std::size_t size) {
  const std::lock_guard lock(state.mutex);
  std::memcpy(to, reinterpret_cast<void*>(state.memory.find(from, size).backing), size);
  state.counts["bytes to host"] += static_cast<long>(size);
}

}  // extern "C"
