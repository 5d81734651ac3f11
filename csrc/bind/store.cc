// The store's operations that are not on the path of a request.
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <system_error>

#include "bind/device.h"
#include "bind/digest.h"
#include "bind/gil.h"
#include "bind/names.h"
#include "bind/topics.h"
#include "cuda/device_store.h"

namespace servecore::bind {
namespace {

// Unmapping takes a while, and may first have to wait for copies.
struct DeleteWithoutGil {
  void operator()(cuda::DeviceStore* store) const {
    without_gil([store] { delete store; });
  }
};
using OwnedStore = std::unique_ptr<cuda::DeviceStore, DeleteWithoutGil>;

OwnedStore new_store(std::size_t size, const py::bytes& secret, std::optional<int> device) try {
  return OwnedStore(
      new cuda::DeviceStore(size, secret_from(secret), device ? &device_at(*device) : nullptr));
} catch (const std::system_error& error) {
  PyErr_SetString(PyExc_MemoryError, error.what());
  throw py::error_already_set();
}

void invalidate(cuda::DeviceStore& store, py::handle model, py::handle version) {
  const NameId id = model_id(store, model);
  const NameId name = version.is_none() ? id : version_id(store, model, version);
  without_gil([&] { store.invalidate(name, id); });
}

void invalidate_function(cuda::DeviceStore& store, const py::bytes& identity, py::handle model) {
  const NameId name = function_id(store, contents(identity));
  const auto id = model.is_none() ? std::nullopt : std::optional(model_id(store, model));
  without_gil([&] { store.invalidate(name, id); });
}

std::size_t evict(cuda::DeviceStore& store, std::size_t count) {
  return work_on(std::min(count, kLongWorkBytes) * kInlineBytes,
                 [&] { return store.evict(count); });
}

py::dict counters(cuda::DeviceStore& store, py::handle model) {
  using namespace py::literals;
  if (store.has_readers()) without_gil([&] { store.reap(); });
  const Counters counted =
      store.stats(model.is_none() ? std::nullopt : std::optional(model_id(store, model)));
  return py::dict("capacity"_a = store.capacity(), "used_bytes"_a = counted.used_bytes,
                  "entries"_a = counted.entries, "hits"_a = counted.hits,
                  "misses"_a = counted.misses, "inserts"_a = counted.inserts,
                  "rejected"_a = counted.rejected, "evictions"_a = counted.evictions,
                  "expirations"_a = counted.expirations, "errors"_a = counted.errors,
                  "lookup_ns"_a = counted.lookup_ns, "insert_ns"_a = counted.insert_ns,
                  "saved_ns"_a = counted.saved_ns);
}

}  // namespace

void init_store(py::module_& module) {
  module.attr("MIN_SIZE") = Ledger::kMinBytes;
  module.attr("MAX_SIZE") = Ledger::kMaxBytes;
  module.attr("SECRET_BYTES") = kSecretBytes;
  py::class_<cuda::DeviceStore, OwnedStore>(module, "Store")
      .def(py::init(&new_store))
      .def("invalidate", &invalidate)
      .def("invalidate_function", &invalidate_function)
      .def("clear", [](cuda::DeviceStore& store) { without_gil([&] { store.clear(); }); })
      .def("evict", &evict)
      .def("counters", &counters);
}

}  // namespace servecore::bind
