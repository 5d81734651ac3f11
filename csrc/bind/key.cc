#include "bind/key.h"

#include <algorithm>
#include <array>

#include "bind/digest.h"

namespace servecore::bind {
namespace {

PyTypeObject* key_type = nullptr;

KeyObject& as_key(PyObject* object) { return *reinterpret_cast<KeyObject*>(object); }

void dealloc_key(PyObject* self) {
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
  const bool equal = left.origin == right.origin && left.key.digest == right.key.digest &&
                     left.key.stamp.epoch == right.key.stamp.epoch &&
                     as_text(left.key.request) == as_text(right.key.request);
  return PyBool_FromLong(equal == (operation == Py_EQ));
}

PyObject* key_digest(PyObject* self, void* /*closure*/) {
  return guarded([&] { return as_int(as_key(self).key.digest); });
}

}  // namespace

py::object new_key(const Key& key, std::uint64_t origin, Writer* frame) {
  const bool adopt = frame != nullptr && frame->on_heap() && frame->size() == key.request.size();
  auto* made = PyObject_NewVar(KeyObject, key_type, adopt ? 0 : std::ssize(key.request));
  if (made == nullptr) throw py::error_already_set();
  made->key = key;
  made->origin = origin;
  made->missed_ns = 0;
  made->adopted = adopt ? frame->release() : nullptr;
  if (!adopt) {
    auto* request = reinterpret_cast<std::byte*>(made + 1);
    std::ranges::copy(key.request, request);
    made->key.request = {request, key.request.size()};
  }
  return own(reinterpret_cast<PyObject*>(made));
}

KeyObject& key_from(py::handle object, std::uint64_t origin) {
  if (!Py_IS_TYPE(object.ptr(), key_type)) [[unlikely]] {
    throw py::type_error("expected a key from Cache.key(), not " + type_name(object));
  }
  KeyObject& key = as_key(object.ptr());
  if (key.origin != origin) [[unlikely]] {
    throw py::value_error("this key was made by another cache; make one with this cache's key()");
  }
  return key;
}

void init_key(py::module_& module) {
  static std::array<PyGetSetDef, 2> properties{
      {{"_digest", key_digest, nullptr, nullptr, nullptr}}};
  std::array slots{
      slot(Py_tp_doc, "A hashed request. Made by Cache.key(), and valid for that cache only."),
      slot(Py_tp_dealloc, dealloc_key),
      slot(Py_tp_hash, hash_key),
      slot(Py_tp_richcompare, compare_keys),
      slot(Py_tp_getset, properties.data()),
      PyType_Slot{}};
  key_type = add_type(
      module, {"servecore.Key", sizeof(KeyObject), 1,
               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
               slots.data()});
}

}  // namespace servecore::bind
