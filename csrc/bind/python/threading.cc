// Gives Python what it needs in order not to rely on the GIL.
#include "bind/python/threading.h"

namespace servecore::bind {
namespace {

// add_counts(counters, index, amount, index, amount...). A repository's hit calls it, so it does
// not go through pybind11. The counters may be in a file that other processes read.
PyObject* add_counts(PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) {
  return translate_errors([&] {
    const Py_buffer* view =
        count % 2 == 1 && PyMemoryView_Check(args[0]) ? PyMemoryView_GET_BUFFER(args[0]) : nullptr;
    if (view == nullptr || view->readonly != 0 || view->ndim != 1 || view->format[0] != 'q' ||
        view->strides[0] != sizeof(std::int64_t)) {
      throw py::type_error("add_counts takes a memoryview of int64s, and pairs of integers");
    }
    for (Py_ssize_t i = 1; i < count; i += 2) {
      const Py_ssize_t index = PyLong_AsSsize_t(args[i]);
      const std::int64_t amount = PyLong_AsLongLong(args[i + 1]);
      if ((index == -1 || amount == -1) && PyErr_Occurred() != nullptr) raise_current();
      if (index < 0 || index >= view->shape[0]) throw py::index_error("there is no such counter");
      std::int64_t& counter = static_cast<std::int64_t*>(view->buf)[index];
      if (kFreeThreaded) {
        std::atomic_ref(counter).fetch_add(amount, std::memory_order_relaxed);
      } else {
        counter += amount;
      }
    }
    return py::none();
  });
}

}  // namespace

void init_threading(py::module_& module) {
  struct Counter {
    Count value = 0;
  };
  py::class_<Counter>(module, "Counter")
      .def(py::init<>())
      .def("add", [](Counter& counter, std::int64_t amount) { counter.value += amount; })
      .def_property_readonly("value",
                             [](const Counter& counter) -> std::int64_t { return counter.value; });
  static std::array<PyMethodDef, 2> functions{
      {{"add_counts", as_method(add_counts), METH_FASTCALL, nullptr}}};
  check(PyModule_AddFunctions(module.ptr(), functions.data()));
  module.def("defer_refcount", &defer_refcount);
}

}  // namespace servecore::bind
