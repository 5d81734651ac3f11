// Binds TierCodec and TierLookup, and the few things that a tier asks of a store.
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "bind/cache/call_site.h"
#include "bind/cache/key.h"
#include "bind/cache/model_log.h"
#include "bind/codec/decoder.h"
#include "bind/python/gil.h"
#include "bind/tiers/lookup.h"

namespace servecore::bind {
namespace {

// A key as another process can name it.
struct PortableKey {
  Digest digest;  // without an epoch
  Scope scope;
  std::uint32_t unused = 0;
};

const Key& key_in(const Store& store, py::handle key) { return key_from(key, store.id()).key; }

template <class Plain>
Plain plain_from(const py::bytes& bytes) {
  Reader reader(contents(bytes));
  return reader.take_plain<Plain>();
}

template <class Plain>
py::bytes bytes_of(const Plain& value) {
  return as_text(std::as_bytes(std::span(&value, 1)));
}

// The three NameIds, or None if any of them has been invalidated.
py::object scope_if_valid(const Store& store, const Stamp& stamp) {
  if (!store.is_valid(stamp)) return py::none();
  return py::make_tuple(stamp.scope.model, stamp.scope.version, stamp.scope.function);
}

std::shared_ptr<TierCodec> new_codec(const py::object& store, const py::bytes& keys,
                                     py::handle default_ttl) {
  return std::make_shared<TierCodec>(store, store.cast<cuda::DeviceStore*>(),
                                     Sealer(plain_from<Sealer::Keys>(keys)),
                                     ttl_from(default_ttl.ptr(), 0));
}

// Returns each key's name with its sealed value.
py::dict seal(const TierCodec& tier, const py::list& keys, const py::list& encodings,
              std::uint64_t ttl_ns, std::uint64_t cost_ns, const py::bytes& tokens) {
  SealedHeader header{.mac = {},
                      .version = SealedHeader::kVersion,
                      .cost_ns = static_cast<float>(cost_ns),
                      .name = 0,
                      .size = 0,
                      .ttl_ns = ttl_ns,
                      .written_ns = wall_clock_ns(),
                      .tokens = plain_from<TokensDigest>(tokens)};
  py::dict values;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Key& key = key_in(*tier.store, keys[i]);
    const HeldBuffer held(encodings[i]);
    header.name = tier.sealer.name(UseSet::id_of(key.digest));
    header.size = held.bytes().size();
    const py::object value = own(
        PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(sizeof header + header.size)));
    auto* out = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(value.ptr()));
    without_gil_if_large(header.size, [&] {
      header.mac = tier.sealer.sign(key, header, held.bytes());
      std::memcpy(out, &header, sizeof header);
      copy_bytes(held.bytes(), out + sizeof header);
    });
    values[py::int_(header.name)] = value;
  }
  return values;
}

std::vector<std::int64_t> take_used_names(const TierCodec& tier) {
  return without_gil([&] {
    std::vector<std::int64_t> names;
    for (const std::uint64_t id : tier.store->take_uses()) names.push_back(tier.sealer.name(id));
    std::ranges::sort(names);
    return names;
  });
}

// The response to a lookup of one key, or `otherwise`. A hit is counted for `site`, if not None.
py::object response_of(TierLookup& lookup, py::object otherwise, py::handle site) {
  const std::uint64_t hits = lookup.keep([&](const TierLookup::Found& found) {
    const bool is_readable =
        try_decode([&] { otherwise = decode_flat(found.encoding); },
                   [&](const std::string& cause) {
                     log_unreadable(*lookup.tier().store, lookup.stamp(), cause);
                   });
    return is_readable ? std::optional<std::uint64_t>(1) : std::nullopt;
  });
  if (hits > 0 && !site.is_none()) call_site_from(site).count_as_hits(1);
  return otherwise;
}

// A whole lookup of one key in one call, which takes a third off a hit from the disk.
// `read((name, *scope))` returns the rows of a query, and a row is a 1-tuple. Returns the response,
// the key if there is none, or NotImplemented if the log position has moved or a value is damaged.
py::object look_up_one(const std::shared_ptr<TierCodec>& tier, const py::object& key,
                       py::handle site, std::uint64_t log_position, py::handle read,
                       const py::bytes& tokens) {
  TierLookup lookup(tier, std::span(&key, 1));
  const Scope& scope = lookup.stamp().scope;
  if (lookup.log_position() != log_position) return keep(Py_NotImplemented);
  if (tier->store->is_valid(lookup.stamp())) {
    const py::list rows =
        read(py::make_tuple(lookup.name(0), scope.model, scope.version, scope.function));
    for (const py::handle row : rows) {
      const py::object value = row.cast<py::tuple>()[0];
      if (!PyBytes_Check(value.ptr()) || lookup.open_all(value, tokens) > 0) {
        return keep(Py_NotImplemented);
      }
    }
  }
  ++tier->lookups;
  return response_of(lookup, key, site);
}

void bind_classes(py::module_& module) {
  py::class_<TierLookup>(module, "TierLookup")
      .def("names",
           [](const TierLookup& lookup) {
             py::list names(lookup.size());
             for (std::size_t i = 0; i < lookup.size(); ++i) names[i] = lookup.name(i);
             return names;
           })
      .def("scope",
           [](const TierLookup& lookup) {
             return scope_if_valid(*lookup.tier().store, lookup.stamp());
           })
      .def("log_position", &TierLookup::log_position)
      .def("open_all", &TierLookup::open_all)
      .def("open", &TierLookup::open)
      .def("count_errors", &TierLookup::count_errors)
      .def("log_unreadable",
           [](const TierLookup& lookup, const py::str& cause) {
             log_unreadable(*lookup.tier().store, lookup.stamp(), printable(cause));
           })
      .def("response", &response_of)
      .def("kept", &TierLookup::kept);
  py::class_<TierCodec, std::shared_ptr<TierCodec>>(module, "TierCodec")
      .def(py::init(&new_codec))
      .def("lookup",
           [](const std::shared_ptr<TierCodec>& tier, const std::vector<py::object>& keys) {
             tier->lookups += keys.size();
             return TierLookup(tier, keys);
           })
      .def("look_up_one", &look_up_one)
      .def("name",
           [](const TierCodec& tier, py::handle key) {
             return tier.sealer.name(UseSet::id_of(key_in(*tier.store, key).digest));
           })
      .def("seal", &seal)
      .def("take_used_names", &take_used_names)
      .def("counts",
           [](const TierCodec& tier) {
             const std::uint64_t hits = tier.hits;  // first, so that the misses are not negative
             return py::make_tuple(hits, tier.lookups - hits, tier.errors.load());
           })
      .def("reset_counts", [](TierCodec& tier) { tier.lookups = tier.hits = tier.errors = 0; });
}

}  // namespace

void init_tiers(py::module_& module) {
  using cuda::DeviceStore;
  bind_classes(module);
  module.attr("SEALER_KEY_BYTES") = sizeof(Sealer::Keys);
  module.attr("SEALED_HEADER_BYTES") = sizeof(SealedHeader);
  module.def("valid_scope", [](const DeviceStore& store, py::handle key) {
    return scope_if_valid(store, key_in(store, key).stamp);
  });
  module.def("portable_key", [](const DeviceStore& store, py::handle given) {
    const Key& key = key_in(store, given);
    return bytes_of(
        PortableKey{.digest = with_epoch(key.digest, key.stamp.epoch), .scope = key.stamp.scope});
  });
  module.def("replay_invalidation", [](DeviceStore& store, std::uint64_t from, std::uint64_t to,
                                       std::optional<NameId> name) {
    return without_gil_if(store.is_locked(),
                          [&] { return store.replay_invalidation(from, to, name); });
  });
  module.def("replay_deletion",
             [](DeviceStore& store, std::uint64_t from, std::uint64_t to, const py::bytes& key) {
               const auto deleted = plain_from<PortableKey>(key);
               return without_gil_if(store.is_locked(), [&] {
                 return store.replay_deletion(from, to, deleted.scope, deleted.digest);
               });
             });
  module.def("log_too_large", [](DeviceStore& store, py::handle key, const py::str& cause) {
    log_too_large(store, key_in(store, key).stamp, printable(cause));
  });
}

}  // namespace servecore::bind
