#include "bind/cache/cache.h"

#include <array>

#include "bind/python/argument_parser.h"
#include "core/base/reduce.h"

namespace servecore::bind {
namespace {

struct CacheObject {
  PyObject header;
  CacheState state;
};

// These are set on import.
PyTypeObject* cache_type = nullptr;
ArgumentParser<3> key_parser;
ArgumentParser<3> get_parser;
ArgumentParser<4> put_parser;
ArgumentParser<1> delete_parser;

CacheState& state_of(PyObject* self) { return reinterpret_cast<CacheObject*>(self)->state; }

PyObject* new_cache(PyTypeObject* type, PyObject* /*args*/, PyObject* /*kwargs*/) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self != nullptr) new (&state_of(self)) CacheState(self);
  return self;
}

void dealloc_cache(PyObject* self) {
  state_of(self).~CacheState();
  free_instance(self);
}

PyObject* cache_open(PyObject* self, PyObject* args) {
  return translate_errors([&] {
    const auto [owner, ttl, exact, tiers] =
        py::handle(args).cast<std::tuple<py::object, py::object, bool, py::object>>();
    state_of(self).open(owner, tiers, ttl_from(ttl.ptr(), 0), exact);
    return py::none();
  });
}

PyObject* cache_close(PyObject* self, PyObject* /*unused*/) {
  return translate_errors([&] {
    state_of(self).close();
    return py::none();
  });
}

PyObject* cache_tiers(PyObject* self, void* /*closure*/) {
  return translate_errors([&] {
    CacheState& cache = state_of(self);
    CacheState::ThreadState* thread = cache.enter();
    if (thread == nullptr) return keep(Py_None);
    py::object tiers = keep(cache.tiers().ptr());
    cache.leave(*thread);
    return tiers ? tiers : keep(Py_None);
  });
}

PyObject* cache_closed(PyObject* self, void* /*closure*/) {
  return PyBool_FromLong(!state_of(self).is_open());
}

PyObject* cache_store(PyObject* self, void* /*closure*/) {
  return translate_errors(
      [&] { return keep(CacheCall(state_of(self)).cache().store_owner().ptr()); });
}

// With `kHasContext`, the request is a dict whose first item, in order of names, is not the user's.
template <bool kHasContext>
PyObject* cache_key(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return translate_errors([&] {
    const auto [request, model, given_version] = key_parser.parse(args, count, keywords);
    PyObject* version = given_version == nullptr ? Py_None : given_version;

    const CacheCall call(state_of(self));
    CacheState& cache = call.cache();
    const std::uintptr_t names =
        reinterpret_cast<std::uintptr_t>(model) ^ (reinterpret_cast<std::uintptr_t>(version) << 1U);
    KeyPrefix& prefix = call.prefixes()[reduce(
        static_cast<std::uint32_t>(names >> 4U) * 0x9E3779B1U, call.prefixes().size())];
    RequestEncoder encoder = call.new_request();
    KeyDraft draft(encoder.head());
    const Stamp stamp = prefix.write(encoder.head(), call.store(), model, version);
    if constexpr (kHasContext) encoder.leave_first_item_uncounted();
    encoder.sorted_tree(request, "request");
    const Key key = encoder.key(stamp);
    call.store().prefetch(key.digest);
    return draft.finish(key, cache.store_id);
  });
}

// Returns null on a miss.
[[gnu::noinline]] py::object ask_tiers(py::handle tiers, PyObject* key) {
  py::object response = tiers.attr("get")(py::handle(key));
  return response.ptr() == key ? py::object() : response;
}

template <bool kAsksTiers>
PyObject* cache_get(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return translate_errors([&] {
    const auto [given_key, fallback, copy] = get_parser.parse(args, count, keywords);
    const int lend = copy == nullptr ? 0 : PyObject_Not(copy);
    check(lend);

    CacheCall call(state_of(self));
    KeyObject& key = key_from(given_key, call.cache().store_id);
    py::object response = call.get(key.key, {.lend = lend != 0});
    if (response) return response;
    if (const py::handle tiers = call.cache().tiers(); kAsksTiers && tiers) {
      if (py::object found = ask_tiers(tiers, given_key)) return found;
    }
    key.note_miss();
    return keep(fallback == nullptr ? Py_None : fallback);
  });
}

// Looks the key up again without counting, for a caller whose miss is already counted. On a miss it
// returns the key itself, whose cost counts from now, since the caller's waiting is over.
PyObject* cache_peek(PyObject* self, PyObject* key) {
  return translate_errors([&] {
    CacheCall call(state_of(self));
    KeyObject& wanted = key_from(key, call.cache().store_id);
    if (py::object response = call.get(wanted.key, kUncounted)) return response;
    wanted.note_miss();
    return keep(key);
  });
}

// With `kWaits`, it waits afterwards while the disk's queue of writes is full.
template <bool kWaits>
PyObject* cache_put(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  return translate_errors([&] {
    const auto [key, response, ttl, cost] = put_parser.parse(args, count, keywords);
    CacheCall call(state_of(self));
    const bool is_held = call.put(key_from(key, call.cache().store_id), response,
                                  ttl_from(ttl, call.cache().ttl_ns), cost);
    if (const py::handle tiers = call.cache().tiers(); kWaits && tiers) [[unlikely]]
      tiers.attr("wait_for_room")();
    return py::bool_(is_held);
  });
}

PyObject* cache_delete(PyObject* self, PyObject* const* args, Py_ssize_t count,
                       PyObject* keywords) {
  return translate_errors([&] {
    const auto [key] = delete_parser.parse(args, count, keywords);
    const CacheCall call(state_of(self));
    Store& store = call.store();
    const Key& removed = key_from(key, call.cache().store_id).key;
    const auto erase = [&] {
      return without_gil_if(store.is_locked(), [&] { return store.erase(removed); });
    };
    const py::handle tiers = call.cache().tiers();
    if (!tiers) return py::bool_(erase());
    // The store goes last as well, since a concurrent lookup may fetch a tier's copy back into it.
    bool existed = erase();
    try {
      existed = tiers.attr("delete")(py::handle(key)).cast<bool>() || existed;
    } catch (const py::error_already_set&) {
      erase();
      throw;
    }
    return py::bool_(erase() || existed);
  });
}

constexpr const char* kKeyDoc = R"(key($self, /, request, *, model, version=None)
--

Hash a request once, for get, put and delete.

The order of a top-level dict's names does not count. Version 1 and "1" are the same.
A key made before `invalidate` or `clear` finds and stores nothing after it.)";

constexpr const char* kGetDoc = R"(get($self, /, key, default=None, *, copy=True)
--

Return the response for a key, or `default` on a miss.

With `copy=False`, NumPy arrays are read-only views that keep their entry's memory in use.)";

constexpr const char* kPutDoc = R"(put($self, /, key, response, *, ttl=None, cost=None)
--

Store a copy of a response, and return whether the cache now holds one for the key.

A key that is already held keeps its first response. `ttl`, in seconds, overrides the cache's.
`cost` is the seconds that a hit saves. By default it is the time since the key missed.)";

constexpr const char* kDeleteDoc = R"(delete($self, /, key)
--

Remove a key's entry, and return whether there was one.)";

constexpr const char* kCloseDoc = R"(close($self, /)
--

Write what is queued for the disk and Redis, and give the memory back once no borrowed array needs it.
Any further use raises ValueError.)";

}  // namespace

CacheState& cache_from(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), cache_type) == 0) {
    throw py::type_error("expected a Cache, not " + type_name(object));
  }
  return state_of(object.ptr());
}

void init_cache(py::module_& module) {
  key_parser = {"key", {"request", "model", "version"}, 2, 1};
  get_parser = {"get", {"key", "default", "copy"}, 1, 2};
  put_parser = {"put", {"key", "response", "ttl", "cost"}, 2, 2};
  delete_parser = {"delete", {"key"}, 1, 1};
  constexpr int kFast = METH_FASTCALL | METH_KEYWORDS;
  static std::array<PyMethodDef, 11> methods{{
      {"key", as_method(cache_key<false>), kFast, kKeyDoc},
      {"_key_with_context", as_method(cache_key<true>), kFast, nullptr},
      {"get", as_method(cache_get<true>), kFast, kGetDoc},
      {"_get_local", as_method(cache_get<false>), kFast, nullptr},
      {"put", as_method(cache_put<true>), kFast, kPutDoc},
      {"_put_without_waiting", as_method(cache_put<false>), kFast, nullptr},
      {"delete", as_method(cache_delete), kFast, kDeleteDoc},
      {"close", cache_close, METH_NOARGS, kCloseDoc},
      {"_peek", cache_peek, METH_O, nullptr},
      {"_open", cache_open, METH_VARARGS, nullptr},
  }};
  static std::array<PyGetSetDef, 4> properties{{
      {"closed", cache_closed, nullptr, "Whether close() was called.", nullptr},
      {"_tiers", cache_tiers, nullptr, nullptr, nullptr},
      {"_store", cache_store, nullptr, nullptr, nullptr},
  }};
  std::array slots{slot(Py_tp_new, new_cache), slot(Py_tp_dealloc, dealloc_cache),
                   slot(Py_tp_methods, methods.data()), slot(Py_tp_getset, properties.data()),
                   PyType_Slot{}};
  cache_type = add_type(module, {"servecore._core.CacheBase", sizeof(CacheObject), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots.data()});
  // CPython's fast path for a C method applies only when the instance's exact class defines the
  // method. So Cache, a Python subclass, gets its own descriptors for these methods.
  module.def("define_methods", [](const py::type& subclass) {
    auto* type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
    if (PyType_IsSubtype(type, cache_type) == 0) throw py::type_error("expected a cache class");
    for (PyMethodDef* method = methods.data(); method->ml_name != nullptr; ++method) {
      subclass.attr(method->ml_name) = own(PyDescr_NewMethod(type, method));
    }
  });
  module.def("check_names", &check_names);
  module.def("check_ttl", [](py::handle ttl) { ttl_from(ttl.ptr(), 0); });
}

}  // namespace servecore::bind
