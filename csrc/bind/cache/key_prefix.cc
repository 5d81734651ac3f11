#include "bind/cache/key_prefix.h"

#include "bind/cache/model_log.h"
#include "bind/codec/encoder.h"

namespace servecore::bind {
namespace {

NameId id_of(const Store& store, Bytes encoded) {
  return static_cast<NameId>(store.digest(encoded).low);
}

void write_name(Writer& out, py::handle name) {
  py::object holder;
  out.put_plain(Kind::kStr);
  out.put_framed(utf8_of(name.ptr(), holder));
}

void write_model(Writer& out, py::handle model) {
  if (!PyUnicode_Check(model.ptr())) {
    throw py::type_error("model must be a str, not " + type_name(model));
  }
  write_name(out, model);
}

void write_version(Writer& out, py::handle version) {
  if (version.is_none()) return out.put_plain(Kind::kNone);
  if (PyUnicode_Check(version.ptr())) return write_name(out, version);
  if (PyBool_Check(version.ptr()) || !PyIndex_Check(version.ptr())) {
    throw py::type_error("version must be a str, an int or None, not " + type_name(version));
  }
  write_name(out, own(PyNumber_ToBase(version.ptr(), 10)));
}

}  // namespace

NameId model_id(const Store& store, py::handle model) {
  Writer encoded;
  write_model(encoded, model);
  return id_of(store, encoded.bytes());
}

NameId version_id(const Store& store, py::handle model, py::handle version) {
  Writer encoded;
  write_model(encoded, model);
  write_version(encoded, version);
  return id_of(store, encoded.bytes());
}

void check_names(py::handle model, py::handle version) {
  Writer encoded;
  write_model(encoded, model);
  write_version(encoded, version);
}

NameId function_id(const Store& store, Bytes identity) {
  Writer encoded;
  encoded.put_plain(Kind::kBytes);
  encoded.put(identity);
  return id_of(store, encoded.bytes());
}

void KeyPrefix::set_names(Store& store, PyObject* model, PyObject* version, Bytes identity) {
  Writer encoded;
  Scope scope{};
  write_model(encoded, model);
  scope.model = id_of(store, encoded.bytes());
  const bool is_another_model = encoded_.empty() || scope.model != stamp_.scope.model;
  if (is_another_model) note_model_name(store, scope.model, model);
  write_version(encoded, version);
  scope.version = id_of(store, encoded.bytes());
  encoded.put_framed(identity);
  scope.function = function_id(store, identity);

  // Only exact str and int objects are remembered. Subclasses may be mutable, or run code when they
  // are released.
  const bool plain =
      PyUnicode_CheckExact(model) &&
      (version == Py_None || PyUnicode_CheckExact(version) || PyLong_CheckExact(version));
  encoded_ = as_text(encoded.bytes());
  stamp_ = store.stamp(scope);
  if (py::object holder; is_another_model && store.is_shared()) {
    store.model_names().set(stamp_.model_slot, as_text(utf8_of(model, holder)));
  }
  model_ = plain ? keep(model) : py::object();
  version_ = plain ? keep(version) : py::object();
}

}  // namespace servecore::bind
