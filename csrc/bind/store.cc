// The store's operations that are not on the path of a request.
#include "core/store.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <system_error>

#include "bind/digest.h"
#include "bind/gil.h"
#include "bind/names.h"
#include "bind/topics.h"

namespace servecore::bind {
namespace {

std::unique_ptr<Store> new_store(std::size_t size, const py::bytes& secret) try {
  return std::make_unique<Store>(size, secret_from(secret));
} catch (const std::system_error& error) {
  PyErr_SetString(PyExc_MemoryError, error.what());
  throw py::error_already_set();
}

void invalidate(Store& store, py::handle model, py::handle version) {
  const NameId id = model_id(store, model);
  const NameId name = version.is_none() ? id : version_id(store, model, version);
  without_gil([&] { store.invalidate(name, id); });
}

void invalidate_function(Store& store, const py::bytes& identity, py::handle model) {
  const NameId name = function_id(store, contents(identity));
  const auto id = model.is_none() ? std::nullopt : std::optional(model_id(store, model));
  without_gil([&] { store.invalidate(name, id); });
}

std::size_t evict(Store& store, std::size_t count) {
  return work_on(std::min(count, kLongWorkBytes) * kInlineBytes,
                 [&] { return store.evict(count); });
}

py::dict counters(Store& store, py::handle model) {
  using namespace py::literals;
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
  py::class_<Store>(module, "Store")
      .def(py::init(&new_store))
      .def("invalidate", &invalidate)
      .def("invalidate_function", &invalidate_function)
      .def("clear", [](Store& store) { without_gil([&] { store.clear(); }); })
      .def("evict", &evict)
      .def("counters", &counters);
}

}  // namespace servecore::bind
