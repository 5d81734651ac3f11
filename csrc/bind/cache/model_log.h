// Warns of responses that are too large and of entries that cannot be read back. Each of the two is
// logged once for each model of a store, on the "servecore" logger. A hit never gets here.
//
// A key has only a hash of its model's name, so the names are noted as keys are made. A store notes
// a bounded number of them, and any further models count as one. Any Python thread may call these.
#pragma once

#include <string>

#include "bind/python/c_api.h"
#include "core/store.h"

namespace servecore::bind {

void note_model_name(const Store& store, NameId model, py::handle name);
void forget_model_names(const Store& store);

[[gnu::cold]] void log_too_large(const Store& store, const Stamp& stamp, const std::string& cause);
[[gnu::cold]] void log_unreadable(const Store& store, const Stamp& stamp, const std::string& cause);

// For a put that was refused. Logs nothing if an empty store would have had room for the entry.
[[gnu::cold]] void log_if_too_large(const Store& store, const Key& key, std::size_t head_size,
                                    std::size_t body_size, std::size_t arena_size = 0);

}  // namespace servecore::bind
