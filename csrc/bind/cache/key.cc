#include "bind/cache/key.h"

#include <algorithm>
#include <array>

#include "bind/codec/digest.h"
#include "bind/python/threading.h"

namespace servecore::bind {
namespace {

PyTypeObject* key_type = nullptr;

// A key that holds 1 KiB of data is too large for Python's allocator and for malloc's fast path. So
// keys of about that size all get this capacity, and one freed key is kept for reuse. A
// free-threaded build keeps none, since its allocator has such a list for each thread.
constexpr Py_ssize_t kRecycledCapacity = 1280;
KeyObject* spare_key = nullptr;

bool is_recycled(Py_ssize_t capacity) {
  return capacity > kRecycledCapacity / 2 && capacity <= kRecycledCapacity;
}

py::object allocate_key(Py_ssize_t capacity) {
  if (is_recycled(capacity) && spare_key != nullptr) {
    return own(PyObject_Init(&std::exchange(spare_key, nullptr)->header.ob_base, key_type));
  }
  auto* key =
      PyObject_NewVar(KeyObject, key_type, is_recycled(capacity) ? kRecycledCapacity : capacity);
  if (key == nullptr) raise_current();
  key->cost = 0;
  key->adopted = nullptr;
  return own(&key->header.ob_base);
}

std::byte* request_storage(KeyObject& key) { return reinterpret_cast<std::byte*>(&key + 1); }

KeyObject& as_key(PyObject* object) { return *reinterpret_cast<KeyObject*>(object); }

// Sets the cost that a put will record, in nanoseconds. With None, it will count from now.
PyObject* set_cost(PyObject* self, PyObject* ns) {
  return translate_errors([&] {
    if (ns == Py_None) {
      as_key(self).note_miss();
    } else {
      as_key(self).set_cost(std::max<std::int64_t>(py::handle(ns).cast<std::int64_t>(), 0));
    }
    return py::none();
  });
}

// Requires: no other thread has the key yet.
PyObject* skip_disk(PyObject* self, PyObject* /*unused*/) {
  as_key(self).key.stamp.skips_disk = true;
  Py_RETURN_NONE;
}

PyObject* skips_disk(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(as_key(self).key.stamp.skips_disk);
}

void dealloc_key(PyObject* self) {
  if (!kFreeThreaded && Py_SIZE(self) == kRecycledCapacity && spare_key == nullptr) {
    spare_key = &as_key(self);
    spare_key->cost = 0;
    Py_DECREF(key_type);
    return;
  }
  std::free(as_key(self).adopted);
  free_instance(self);
}

Py_hash_t hash_key(PyObject* self) {
  return static_cast<Py_hash_t>(as_key(self).key.digest.low >> 1U);
}

PyObject* compare_keys(PyObject* self, PyObject* other, int operation) {
  if (!Py_IS_TYPE(other, key_type) || (operation != Py_EQ && operation != Py_NE)) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  const KeyObject& left = as_key(self);
  const KeyObject& right = as_key(other);
  const bool equal = left.store_id == right.store_id && left.key.digest == right.key.digest &&
                     left.key.stamp.epoch == right.key.stamp.epoch &&
                     as_text(left.key.request) == as_text(right.key.request);
  return PyBool_FromLong(equal == (operation == Py_EQ));
}

PyObject* key_digest(PyObject* self, void* /*closure*/) {
  return translate_errors([&] { return as_int(as_key(self).key.digest); });
}

}  // namespace

py::object new_key(const Key& key, std::uint64_t store_id, Writer* frame) {
  const bool adopt = frame != nullptr && frame->on_heap() && frame->size() == key.request.size();
  py::object object = allocate_key(adopt ? 0 : std::ssize(key.request));
  KeyObject& made = as_key(object.ptr());
  made.key = key;
  made.store_id = store_id;
  if (adopt) {
    made.adopted = frame->release();
  } else {
    copy_bytes(key.request, request_storage(made));
    made.key.request = {request_storage(made), key.request.size()};
  }
  return object;
}

KeyDraft::KeyDraft(Writer& frame) : frame_(&frame), draft_(allocate_key(kRecycledCapacity)) {
  frame.start_in({request_storage(as_key(draft_.ptr())), kRecycledCapacity});
}

py::object KeyDraft::finish(const Key& key, std::uint64_t store_id) {
  if (frame_->on_heap() || !is_recycled(std::ssize(key.request)))
    return new_key(key, store_id, frame_);
  as_key(draft_.ptr()).key = key;
  as_key(draft_.ptr()).store_id = store_id;
  return std::move(draft_);
}

KeyObject& key_from(py::handle object, std::uint64_t store_id) {
  if (!Py_IS_TYPE(object.ptr(), key_type)) [[unlikely]] {
    throw py::type_error("expected a key from Cache.key(), not " + type_name(object));
  }
  KeyObject& key = as_key(object.ptr());
  if (key.store_id != store_id) [[unlikely]] {
    throw py::value_error("this key was made by another cache; make one with this cache's key()");
  }
  return key;
}

void init_key(py::module_& module) {
  static std::array<PyMethodDef, 3> methods{
      {{"_set_cost", set_cost, METH_O, nullptr}, {"_skip_disk", skip_disk, METH_NOARGS, nullptr}}};
  static std::array<PyGetSetDef, 3> properties{
      {{"_digest", key_digest, nullptr, nullptr, nullptr},
       {"_skips_disk", skips_disk, nullptr, nullptr, nullptr}}};
  std::array slots{
      slot(Py_tp_doc, "A hashed request. Made by Cache.key(), and valid for that cache only."),
      slot(Py_tp_dealloc, dealloc_key),
      slot(Py_tp_hash, hash_key),
      slot(Py_tp_richcompare, compare_keys),
      slot(Py_tp_methods, methods.data()),
      slot(Py_tp_getset, properties.data()),
      PyType_Slot{}};
  key_type = add_type(
      module, {"servecore.Key", sizeof(KeyObject), 1,
               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
               slots.data()});
}

}  // namespace servecore::bind
