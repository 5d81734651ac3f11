// The `base` object of the arrays that get(copy=False) returns. It keeps their entry pinned and
// their store mapped.
#pragma once

#include "bind/python/c_api.h"
#include "core/store.h"

namespace servecore::bind {

struct Lease {
  PyObject header;
  PyObject* store_owner;
  Pin pin;
};

// Requires: pin.lent().
py::object new_lease(Pin pin, py::handle store_owner);

inline const Pin& pin_of(py::handle lease) { return reinterpret_cast<Lease*>(lease.ptr())->pin; }

}  // namespace servecore::bind
