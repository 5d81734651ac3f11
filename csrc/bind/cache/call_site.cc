#include "bind/cache/call_site.h"

#include <algorithm>
#include <array>
#include <memory>

#include "bind/cache/cache.h"
#include "bind/codec/digest.h"

namespace servecore::bind {
namespace {

PyObject* field(py::handle record, const char* name) { return record.attr(name).ptr(); }

bool contains(PyObject* set, PyObject* name) {
  const int found = PySet_Contains(set, name);
  check(found);
  return found != 0;
}

// A fixed name is borrowed, so that threads do not share its count. `holder` owns a computed one.
PyObject* name_for(PyObject* name, PyObject* instance, py::object& holder) {
  if (PyCallable_Check(name) == 0) [[likely]]
    return name;
  holder = own(PyObject_CallOneArg(name, instance));
  return holder.ptr();
}

auto named(PyObject* name) {
  return [name] { return std::string(py::str(name)); };
}

struct CallSiteObject {
  PyObject header;
  PyObject* arguments;  // (cache, spec)
  CallSite* site;
};

PyTypeObject* call_site_type = nullptr;

CallSiteObject& as_site(PyObject* self) { return *reinterpret_cast<CallSiteObject*>(self); }

int init_site(PyObject* self, PyObject* arguments, PyObject* /*kwargs*/) {
  PyObject* done = translate_errors([&] {
    if (as_site(self).site != nullptr) throw py::value_error("a call site is initialised once");
    const auto [cache, spec] = py::handle(arguments).cast<std::pair<py::object, py::object>>();
    as_site(self).site = new CallSite(cache, spec);
    as_site(self).arguments = Py_NewRef(arguments);
    return py::none();
  });
  Py_XDECREF(done);
  return done == nullptr ? -1 : 0;
}

int traverse_site(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_site(self).arguments);
  return 0;
}

void dealloc_site(PyObject* self) {
  PyObject_GC_UnTrack(self);
  delete as_site(self).site;
  Py_XDECREF(as_site(self).arguments);
  free_instance(self);
}

PyObject* site_look_up(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return translate_errors([&] {
    CallSite* site = as_site(self).site;
    if (site == nullptr || count != 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1])) {
      throw py::type_error("look_up takes a call's args and kwargs");
    }
    if (site->sharing.became_shared()) [[unlikely]]
      py::handle(self).attr("on_second_thread")();
    return site->look_up(args[0], args[1]);
  });
}

PyObject* site_digest(PyObject* self, PyObject* arguments) {
  return translate_errors([&] {
    const auto [args, kwargs] = py::handle(arguments).cast<std::pair<py::tuple, py::dict>>();
    return as_int(call_site_from(self).digest(args.ptr(), kwargs.ptr()));
  });
}

PyObject* site_counts(PyObject* self, PyObject* /*unused*/) {
  return translate_errors([&] {
    const auto [hits, misses] = call_site_from(self).counts();
    return py::make_tuple(hits, misses);
  });
}

PyObject* site_reset_counts(PyObject* self, PyObject* /*unused*/) {
  return translate_errors([&] {
    call_site_from(self).reset_counts();
    return py::none();
  });
}

}  // namespace

CallSite::CallSite(py::handle cache, py::handle spec)
    : cache_(&cache_from(cache)),
      positional_(spec.attr("positional").cast<Py_ssize_t>()),
      args_name_(field(spec, "args_name")),
      kwargs_name_(field(spec, "kwargs_name")),
      ignore_(field(spec, "ignore")),
      model_(field(spec, "model")),
      version_(field(spec, "version")),
      identity_(field(spec, "identity")),
      instance_token_(field(spec, "instance_token")),
      key_function_(field(spec, "key")),
      is_method_(spec.attr("is_method").cast<bool>()),
      lend_(!spec.attr("copy").cast<bool>()),
      encodes_args_(args_name_ != Py_None && !contains(ignore_, args_name_)),
      encodes_kwargs_(kwargs_name_ != Py_None && !contains(ignore_, kwargs_name_)) {
  for (const py::handle parameter : spec.attr("parameters")) {
    PyObject* name = field(parameter, "name");
    const bool has_default = parameter.attr("has_default").cast<bool>();
    parameters_.push_back(
        {.name = name,
         .fallback = has_default ? field(parameter, "default") : nullptr,
         .by_keyword = parameter.attr("by_keyword").cast<bool>(),
         .ignored = contains(ignore_, name) || (is_method_ && parameters_.empty()),
         .opaque_default = parameter.attr("opaque_default").cast<bool>()});
  }
}

bool CallSite::match(PyObject* args, PyObject* kwargs, PyObject** values,
                     py::object& extra_kwargs) const {
  const Py_ssize_t given = PyTuple_GET_SIZE(args);
  bool fits = given <= positional_ || args_name_ != Py_None;
  for (Py_ssize_t i = 0; i < std::ssize(parameters_); ++i) {
    values[i] = i < std::min(given, positional_) ? PyTuple_GET_ITEM(args, i) : nullptr;
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, &name, &value) != 0;) {
    auto found = std::ranges::find(parameters_, name, &Parameter::name);
    if (found == parameters_.end()) {
      found = std::ranges::find_if(parameters_, [&](const Parameter& parameter) {
        return PyUnicode_Compare(parameter.name, name) == 0;
      });
    }
    if (found != parameters_.end() && found->by_keyword) {
      fits = std::exchange(values[found - parameters_.begin()], value) == nullptr && fits;
    } else if (kwargs_name_ == Py_None) {
      fits = false;
    } else if (!contains(ignore_, name)) {
      if (!extra_kwargs) extra_kwargs = py::dict();
      check(PyDict_SetItem(extra_kwargs.ptr(), name, value));
    }
  }
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (values[i] == nullptr) values[i] = parameters_[i].fallback;
    fits = fits && values[i] != nullptr;
  }
  return fits;
}

void CallSite::encode_matched(RequestEncoder& encoder, PyObject* args, PyObject* const* values,
                              py::handle extra_kwargs) const {
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    if (parameter.ignored) continue;
    if (parameter.opaque_default && values[i] == parameter.fallback) {
      encoder.head().put_plain(Kind::kDefaultArgument);
    } else {
      encoder.tree(values[i], named(parameter.name));
    }
  }
  if (encodes_args_) {
    const py::object rest = own(PyTuple_GetSlice(args, positional_, PY_SSIZE_T_MAX));
    encoder.tree(rest.ptr(), named(args_name_));
  }
  if (encodes_kwargs_) {
    encoder.sorted_tree(extra_kwargs ? extra_kwargs.ptr() : Py_None,
                        py::handle(kwargs_name_).cast<std::string_view>());
  }
}

Stamp CallSite::encode_owner(const CacheCall& call, RequestEncoder& encoder, PyObject* instance) {
  py::object computed_model;
  py::object computed_version;
  PyObject* model = name_for(model_, instance, computed_model);
  PyObject* version = name_for(version_, instance, computed_version);
  if (version == Py_None && version_ != Py_None) {
    throw py::type_error("version= returned None, which would let all instances share answers");
  }
  const Stamp stamp = threads_.local().prefix.write(encoder.head(), call.store(), model, version,
                                                    contents(identity_));
  if (instance_token_ != Py_None) {
    encoder.head().put_framed(contents(own(PyObject_CallOneArg(instance_token_, instance))));
  }
  return stamp;
}

Stamp CallSite::encode(const CacheCall& call, RequestEncoder& encoder, PyObject* args,
                       PyObject* kwargs) {
  std::array<PyObject*, 16> on_stack;
  std::vector<PyObject*> on_heap(parameters_.size() > on_stack.size() ? parameters_.size() : 0);
  PyObject** values = on_heap.empty() ? on_stack.data() : on_heap.data();
  py::object extra_kwargs;
  const bool fits = match(args, kwargs, values, extra_kwargs);

  if (is_method_ && values[0] == nullptr) throw py::type_error("a method needs its instance");
  const Stamp stamp = encode_owner(call, encoder, is_method_ ? values[0] : Py_None);
  if (key_function_ != Py_None) {
    const py::object request = own(PyObject_Call(key_function_, args, kwargs));
    encoder.tree(request.ptr(), [] { return "key(...)"; });
  } else if (fits) [[likely]] {
    encode_matched(encoder, args, values, extra_kwargs);
  } else {
    // The call does not match the signature. Either the function will raise its own TypeError, or a
    // decorator has changed its parameters. The arguments are encoded as they were passed.
    encoder.head().put_plain(Kind::kUnboundCall);
    const py::object rest = own(PyTuple_GetSlice(args, is_method_ ? 1 : 0, PY_SSIZE_T_MAX));
    encoder.tree(rest.ptr(), [] { return "args"; });
    encoder.sorted_tree(kwargs, "kwargs");
  }
  return stamp;
}

py::object CallSite::look_up(PyObject* args, PyObject* kwargs) {
  CacheCall call(*cache_);
  RequestEncoder encoder = call.new_request();
  const Key key = encoder.key(encode(call, encoder, args, kwargs));
  if (py::object response = call.get(key, {.lend = lend_})) {
    count({.hits = 1});
    return response;
  }
  count({.misses = 1});
  py::object missed = new_key(key, cache_->store_id, &encoder.head());
  key_from(missed, cache_->store_id).note_miss();
  return missed;
}

Digest CallSite::digest(PyObject* args, PyObject* kwargs) {
  const CacheCall call(*cache_);
  RequestEncoder encoder = call.new_request();
  const Key key = encoder.key(encode(call, encoder, args, kwargs));
  return with_epoch(key.digest, key.stamp.epoch);  // mixing the epoch in again removes it
}

CallSite::Counts CallSite::counts() {
  Counts total;
  threads_.for_each([&](const ThreadState& thread) {
    total.hits += thread.hits;
    total.misses += thread.misses;
  });
  total.misses = std::max<std::int64_t>(total.misses, 0);  // a recount may overlap a reset
  return total;
}

void CallSite::count_as_hits(std::int64_t misses) {
  const std::int64_t moved = std::min(misses, counts().misses);
  count({.hits = moved, .misses = -moved});
}

void CallSite::reset_counts() {
  threads_.for_each([](ThreadState& thread) { thread.hits = thread.misses = 0; });
}

CallSite& call_site_from(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), call_site_type) == 0 ||
      as_site(object.ptr()).site == nullptr) {
    throw py::type_error("expected an initialised CallSite, not " + type_name(object));
  }
  return *as_site(object.ptr()).site;
}

void init_call_site(py::module_& module) {
  static std::array<PyMethodDef, 5> methods{{
      {"look_up", as_method(site_look_up), METH_FASTCALL, nullptr},
      {"digest", site_digest, METH_VARARGS, nullptr},
      {"counts", site_counts, METH_NOARGS, nullptr},
      {"reset_counts", site_reset_counts, METH_NOARGS, nullptr},
  }};
  std::array slots{slot(Py_tp_new, PyType_GenericNew),  slot(Py_tp_init, init_site),
                   slot(Py_tp_traverse, traverse_site), slot(Py_tp_dealloc, dealloc_site),
                   slot(Py_tp_methods, methods.data()), PyType_Slot{}};
  call_site_type = add_type(
      module, {"servecore._core.CallSite", sizeof(CallSiteObject), 0,
               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots.data()});
}

}  // namespace servecore::bind
