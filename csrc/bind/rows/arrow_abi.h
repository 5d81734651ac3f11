// The structs of Arrow's C data and C stream interfaces. Arrow fixes their layout, and asks each
// consumer to declare them for itself.
#pragma once

#include <cstdint>

namespace servecore::bind::arrow {

struct Schema {
  const char* format;
  const char* name;
  const char* metadata;
  std::int64_t flags;
  std::int64_t child_count;
  Schema** children;
  Schema* dictionary;
  void (*release)(Schema*);
  void* private_data;
};

struct Array {
  std::int64_t length;
  std::int64_t null_count;
  std::int64_t offset;
  std::int64_t buffer_count;
  std::int64_t child_count;
  const void** buffers;
  Array** children;
  Array* dictionary;
  void (*release)(Array*);
  void* private_data;
};

struct Stream {
  int (*get_schema)(Stream*, Schema*);
  int (*get_next)(Stream*, Array*);  // at the end, leaves the array's `release` null
  const char* (*get_last_error)(Stream*);
  void (*release)(Stream*);
  void* private_data;
};

// Owns a Schema or an Array, once a producer has filled it in.
template <class Struct>
struct Owned : Struct {
  Owned() : Struct{} {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (this->release != nullptr) this->release(this);
  }
};

}  // namespace servecore::bind::arrow
