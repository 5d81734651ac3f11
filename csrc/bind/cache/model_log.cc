#include "bind/cache/model_log.h"

#include <unordered_map>
#include <utility>

namespace servecore::bind {
namespace {

constexpr std::size_t kMaxModels = 1024;
constexpr Py_ssize_t kMaxNameLength = 200;

struct Model {
  py::object name;  // null for the models beyond kMaxModels
  bool logged_too_large = false;
  bool logged_unreadable = false;
};

struct Models {
  std::unordered_map<NameId, Model> named;
  Model others;
};

// Never destroyed, since it holds Python objects and would outlive the interpreter.
std::unordered_map<const Store*, Models>& models_by_store() {
  static auto* all = new std::unordered_map<const Store*, Models>();
  return *all;
}

void log_once(const Store& store, const Stamp& stamp, bool Model::* logged, const char* message,
              const std::string& cause) {
  Models& models = models_by_store()[&store];
  const auto found = models.named.find(stamp.scope.model);
  Model& model = found == models.named.end() ? models.others : found->second;
  if (std::exchange(model.*logged, true)) return;
  const py::str name = model.name ? py::str("model {!r}").format(model.name)
                                  : py::str("a model beyond the first {}").format(kMaxModels);
  const py::object text = own(PyUnicode_DecodeUTF8(cause.data(), std::ssize(cause), "replace"));
  py::module_::import("logging")
      .attr("getLogger")("servecore")
      .attr("warning")(message, name, text);
}

}  // namespace

void note_model_name(const Store& store, NameId model, py::handle name) {
  auto& named = models_by_store()[&store].named;
  if (named.size() < kMaxModels && !named.contains(model)) {
    named[model].name = own(PyUnicode_Substring(name.ptr(), 0, kMaxNameLength));
  }
}

void forget_model_names(const Store& store) { models_by_store().erase(&store); }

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
