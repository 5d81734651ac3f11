#include "bind/cache/lease.h"

#include <array>

#include "bind/python/gil.h"

namespace servecore::bind {
namespace {

PyTypeObject* lease_type = nullptr;

void dealloc_lease(PyObject* self) {
  auto* lease = reinterpret_cast<Lease*>(self);
  without_gil_if(lease->pin.release_would_wait(), [&] { lease->pin.~Pin(); });
  Py_DECREF(lease->store_owner);
  free_instance(self);
}

}  // namespace

py::object new_lease(Pin pin, py::handle store_owner) {
  auto* lease = PyObject_New(Lease, lease_type);
  if (lease == nullptr) throw py::error_already_set();
  lease->store_owner = store_owner.inc_ref().ptr();
  new (&lease->pin) Pin(std::move(pin));
  return own(reinterpret_cast<PyObject*>(lease));
}

void init_lease(py::module_& module) {
  std::array slots{slot(Py_tp_doc, "Keeps a cache entry in place while arrays borrow from it."),
                   slot(Py_tp_dealloc, dealloc_lease), PyType_Slot{}};
  lease_type =
      add_type(module, {"servecore._core.Lease", sizeof(Lease), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()});
}

}  // namespace servecore::bind
