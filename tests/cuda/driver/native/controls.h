// Functions with which tests inspect and control the fake driver. fake_driver.py describes each.
#pragma once

#include "state.h"

extern "C" {

const char* take_misuses() {
  const std::lock_guard lock(state.mutex);
  static thread_local std::string text;
  text.clear();
  text.swap(state.misuses);
  return text.c_str();
}

const char* list_counts() {
  const std::lock_guard lock(state.mutex);
  static thread_local std::string text;
  text.clear();
  for (const auto& [name, value] : state.counts) text += name + "=" + std::to_string(value) + "\n";
  return text.c_str();
}

void fail_call(const char* name, long nth) {
  const std::lock_guard lock(state.mutex);
  state.calls_until_failure[name] = nth;
}

long limit_memory(long bytes) {
  const std::lock_guard lock(state.mutex);
  std::swap(bytes, state.memory_limit);
  return bytes;
}

void alias_registered(long aliases) {
  const std::lock_guard lock(state.mutex);
  state.aliases_registered = aliases != 0;
}

Address create_stream(long device) {
  const std::lock_guard lock(state.mutex);
  state.streams[state.next_handle].device = static_cast<int>(device);
  return state.next_handle++;
}

void set_stream(Address handle, long device, long capturing, long stalled) {
  const std::lock_guard lock(state.mutex);
  Stream& stream = state.stream(handle, device);
  stream.capturing = capturing != 0;
  stream.stalled = stalled != 0;
  state.resumed.notify_all();
}

long queued(Address handle, long device) {
  const std::lock_guard lock(state.mutex);
  return static_cast<long>(state.stream(handle, device).queue.size());
}

void finish_stream(Address handle, long device) {
  const std::lock_guard lock(state.mutex);
  Stream& stream = state.stream(handle, device);
  state.finish(stream, stream.end());
}

void finish_all() {
  const std::lock_guard lock(state.mutex);
  for (auto stream = state.streams.rbegin(); stream != state.streams.rend(); ++stream) {
    if (!stream->second.queue.empty()) state.finish(stream->second, stream->second.end());
  }
}

}  // extern "C"
