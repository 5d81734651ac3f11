#include "bind/cache/model_log.h"

#include <mutex>
#include <optional>
#include <unordered_map>

#include "bind/codec/encoder.h"

namespace servecore::bind {
namespace {

constexpr std::size_t kMaxModels = 1024;
constexpr Py_ssize_t kMaxNameLength = 200;

struct Model {
  std::optional<std::string> name;  // nullopt for the models beyond kMaxModels
  bool logged_too_large = false;
  bool logged_unreadable = false;
};

struct Models {
  std::unordered_map<NameId, Model> named;
  Model others;
};

std::mutex models_mutex;

// Never destroyed, since a store may outlive static destructors. Requires: models_mutex.
std::unordered_map<const Store*, Models>& models_by_store() {
  static auto* all = new std::unordered_map<const Store*, Models>();
  return *all;
}

// Sets one of a model's flags, and returns the model as it was before.
Model mark(const Store& store, NameId id, bool Model::* logged) {
  const std::scoped_lock lock(models_mutex);
  Models& models = models_by_store()[&store];
  const auto found = models.named.find(id);
  Model& model = found == models.named.end() ? models.others : found->second;
  Model before = model;
  model.*logged = true;
  return before;
}

void log_once(const Store& store, const Stamp& stamp, bool Model::* logged, const char* message,
              const std::string& cause) {
  const Model model = mark(store, stamp.scope.model, logged);
  if (model.*logged) return;
  const py::str name = model.name
                           ? py::str("model {!r}")
                                 .format(own(PyUnicode_DecodeUTF8(
                                     model.name->data(), std::ssize(*model.name), "surrogatepass")))
                           : py::str("a model beyond the first {}").format(kMaxModels);
  const py::object text = own(PyUnicode_DecodeUTF8(cause.data(), std::ssize(cause), "replace"));
  py::module_::import("logging")
      .attr("getLogger")("servecore")
      .attr("warning")(message, name, text);
}

}  // namespace

void note_model_name(const Store& store, NameId model, py::handle name) {
  const py::object start = own(PyUnicode_Substring(name.ptr(), 0, kMaxNameLength));
  py::object holder;
  const std::string_view text = as_text(utf8_of(start.ptr(), holder));
  const std::scoped_lock lock(models_mutex);
  auto& named = models_by_store()[&store].named;
  if (named.size() < kMaxModels && !named.contains(model)) named[model].name = text;
}

void forget_model_names(const Store& store) {
  const std::scoped_lock lock(models_mutex);
  models_by_store().erase(&store);
}

void log_too_large(const Store& store, const Stamp& stamp, const std::string& cause) {
  log_once(store, stamp, &Model::logged_too_large,
           "a response of %s is too large to cache: %s. This is logged once for each model.",
           cause);
}

void log_unreadable(const Store& store, const Stamp& stamp, const std::string& cause) {
  log_once(store, stamp, &Model::logged_unreadable,
           "an entry of %s cannot be read back, so it is a miss: %s. This is logged once for each "
           "model.",
           cause);
}

void log_if_too_large(const Store& store, const Key& key, std::size_t head_size,
                      std::size_t body_size, std::size_t arena_size) {
  const auto log = [&](const char* what, std::size_t needed, std::size_t limit) {
    log_too_large(store, key.stamp,
                  what + std::to_string(needed) + " bytes, and a cache of " +
                      std::to_string(store.capacity()) + " bytes has room for " +
                      std::to_string(limit));
  };
  const std::size_t entry_size = Entry::body_offset(key.request.size(), head_size) + body_size;
  if (entry_size > store.max_entry_size()) {
    log("its entry takes ", entry_size, store.max_entry_size());
  } else if (arena_size > store.max_arena_size()) {
    log("its device tensors take ", arena_size, store.max_arena_size());
  }
}

}  // namespace servecore::bind
