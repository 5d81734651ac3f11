// Binds _core.Store: creation, invalidation, eviction, claims and counters. Gets and puts are in
// cache.cc.
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <system_error>

#include "bind/cache/key_prefix.h"
#include "bind/cache/model_log.h"
#include "bind/codec/device_tensor.h"
#include "bind/codec/digest.h"
#include "bind/python/gil.h"
#include "core/eviction/policies.h"
#include "cuda/device_store.h"

namespace servecore::bind {
namespace {

// Destroying a store unmaps its memory and may wait for device copies, so it runs without the GIL.
struct DeleteWithoutGil {
  void operator()(cuda::DeviceStore* store) const {
    forget_model_names(*store);
    without_gil([store] { delete store; });
  }
};
using OwnedStore = std::unique_ptr<cuda::DeviceStore, DeleteWithoutGil>;

OwnedStore new_store(std::size_t size, const py::bytes& secret, std::optional<int> device, int fd,
                     bool is_new, std::string_view policy) try {
  return OwnedStore(new cuda::DeviceStore(size, secret_from(secret),
                                          device ? &device_at(*device) : nullptr,
                                          {.fd = fd, .is_new = is_new}, policy_named(policy)));
} catch (const std::system_error& error) {
  PyErr_SetString(PyExc_MemoryError, error.what());
  throw py::error_already_set();
}

NameId name_id(const cuda::DeviceStore& store, py::handle model, py::handle version) {
  return version.is_none() ? model_id(store, model) : version_id(store, model, version);
}

std::size_t evict(cuda::DeviceStore& store, std::size_t count) {
  return without_gil([&] { return store.evict(count); });
}

py::dict as_dict(const Store& store, const Counters& counted) {
  using namespace py::literals;
  return py::dict("capacity"_a = store.capacity(), "used_bytes"_a = counted.used_bytes,
                  "entries"_a = counted.entries, "hits"_a = counted.hits,
                  "misses"_a = counted.misses, "inserts"_a = counted.inserts,
                  "rejected"_a = counted.rejected, "evictions"_a = counted.evictions,
                  "expirations"_a = counted.expirations, "errors"_a = counted.errors,
                  "lookup_ns"_a = counted.lookup_ns, "insert_ns"_a = counted.insert_ns,
                  "saved_ns"_a = counted.saved_ns);
}

py::dict counters(cuda::DeviceStore& store, py::handle model) {
  if (store.has_readers()) without_gil([&] { store.reap(); });
  const auto name = model.is_none() ? std::nullopt : std::optional(model_id(store, model));
  return as_dict(store, without_gil_if(store.is_locked(), [&] { return store.stats(name); }));
}

// The name and counters of each model that has been looked up or stored. A name may be None.
py::list model_counters(cuda::DeviceStore& store) {
  py::list found;
  for (std::size_t slot = 0; slot < store.model_slots(); ++slot) {
    const Counters counted = store.sum_counters(slot);
    if (counted.hits + counted.misses + counted.inserts + counted.rejected == 0) continue;
    const std::optional<std::string> name = store.model_names().get(slot);
    found.append(
        py::make_tuple(name ? py::object(py::bytes(*name)) : py::none(), as_dict(store, counted)));
  }
  return found;
}

}  // namespace

void init_store(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const LockTimeout& error) {
      PyErr_SetString(PyExc_TimeoutError, error.what());
    }
  });
  module.attr("LAYOUT_VERSION") = StoreState::kLayoutVersion;
  module.attr("TRAILER_BYTES") = Segment::kTrailerBytes;
  module.attr("MIN_SIZE") = StoreState::kMinBytes;
  module.attr("MAX_SIZE") = StoreState::kMaxBytes;
  module.attr("POLICIES") = py::tuple(py::cast(kPolicyNames));
  module.attr("SECRET_BYTES") = kSecretBytes;
  py::class_<cuda::DeviceStore, OwnedStore>(module, "Store")
      .def(py::init(&new_store))
      .def("name_id", &name_id)
      .def("function_id",
           [](const cuda::DeviceStore& store, const py::bytes& identity) {
             return function_id(store, contents(identity));
           })
      .def("invalidate",
           [](cuda::DeviceStore& store, std::optional<NameId> name) {
             without_gil([&] { store.invalidate(name); });
           })
      .def("sweep", [](cuda::DeviceStore& store,
                       std::optional<NameId> name) { without_gil([&] { store.sweep(name); }); })
      .def("latest_epoch", [](const cuda::DeviceStore& store) { return store.latest_epoch(); })
      .def("log_position", [](const cuda::DeviceStore& store) { return store.log_position(); })
      .def("track_uses", [](cuda::DeviceStore& store) { store.track_uses(); })
      .def("secret",
           [](const cuda::DeviceStore& store) { return py::bytes(as_text(store.secret())); })
      .def("fileno", [](const cuda::DeviceStore& store) { return store.region().fd(); })
      .def("evict", &evict)
      .def("claim", [](cuda::DeviceStore& store,
                       std::uint64_t id) { return store.process_locks().claim(id); })
      .def("unclaim",
           [](cuda::DeviceStore& store, std::uint64_t id) { store.process_locks().unclaim(id); })
      .def("is_claimed_elsewhere",
           [](cuda::DeviceStore& store, std::uint64_t id) {
             return store.process_locks().is_claimed_elsewhere(id);
           })
      .def("counters", &counters)
      .def("model_counters", &model_counters);
}

}  // namespace servecore::bind
