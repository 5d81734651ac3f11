// The loops that compare live objects with a snapshot of them, on every call to a function that has
// dependencies. cache/fingerprint/snapshot.py makes the records. Each is a tuple, which keeps its
// objects alive, so an equal address means the same object. The lists of records do not change
// once another thread can see them.
#include <algorithm>
#include <span>

#include "bind/python/c_api.h"
#include "bind/python/threading.h"

namespace servecore::bind {
namespace {

using SnapshotRecord = std::span<PyObject* const>;

SnapshotRecord items_in(PyObject* list_or_tuple) {
  return {PySequence_Fast_ITEMS(list_or_tuple),
          static_cast<std::size_t>(PySequence_Fast_GET_SIZE(list_or_tuple))};
}

template <class Test>
bool all_records(const py::list& records, Test test) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(records.ptr()); ++i) {
    const py::object record = keep(PyList_GET_ITEM(records.ptr(), i));
    if (!PyTuple_Check(record.ptr()) || PyTuple_GET_SIZE(record.ptr()) == 0) {
      throw py::type_error("a snapshot's record is a tuple that is not empty");
    }
    const SnapshotRecord items = items_in(record.ptr());
    if (!test(items.front(), items.subspan(1))) return false;
  }
  return true;
}

bool dict_holds(PyObject* dict, SnapshotRecord expected) {
  if (2 * PyDict_GET_SIZE(dict) != std::ssize(expected)) return false;
  Py_ssize_t at = 0;
  for (std::size_t i = 0; i < expected.size(); i += 2) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    PyDict_Next(dict, &at, &key, &value);
    if (key != expected[i] || value != expected[i + 1]) return false;
  }
  return true;
}

// A record is (dict, key, value, key, value...) or (list, item, item...).
bool same_items(const py::list& records) {
  return all_records(records, [](PyObject* container, SnapshotRecord expected) {
    const ContainerLock lock(container);
    if (PyDict_Check(container)) return dict_holds(container, expected);
    return PyList_Check(container) && std::ranges::equal(items_in(container), expected);
  });
}

// A record is (object, its class, its __dict__).
bool same_instances(const py::list& records) {
  return all_records(records, [](PyObject* object, SnapshotRecord expected) {
    return expected.size() == 2 && reinterpret_cast<PyObject*>(Py_TYPE(object)) == expected[0] &&
           own(PyObject_GenericGetDict(object, nullptr)).ptr() == expected[1];
  });
}

// A record is (result, function, argument, argument...).
bool same_results(const py::list& records, bool by_identity) {
  return all_records(records, [&](PyObject* expected, SnapshotRecord call) {
    if (call.empty()) return false;
    const py::object result =
        own(PyObject_Vectorcall(call.front(), call.subspan(1).data(), call.size() - 1, nullptr));
    if (by_identity) return result.ptr() == expected;
    const int equal = PyObject_RichCompareBool(result.ptr(), expected, Py_EQ);
    check(equal);
    return equal != 0;
  });
}

}  // namespace

void init_snapshot(py::module_& module) {
  module.def("same_structure", [](const py::list& containers, const py::list& instances,
                                  const py::list& references) {
    return same_items(containers) && same_instances(instances) && same_results(references, true);
  });
  module.def("same_results", [](const py::list& probes) { return same_results(probes, false); });
}

}  // namespace servecore::bind
