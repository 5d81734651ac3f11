// What the remote tier needs from C++: keys in a form that is the same on every host, insertion of
// fetched responses, the NH hash for signing them, and the counters and log of a key's model.
#include <pybind11/stl.h>

#include <optional>

#include "bind/cache/key.h"
#include "bind/cache/model_log.h"
#include "bind/codec/decoder.h"
#include "bind/python/gil.h"
#include "core/hash/nh.h"
#include "cuda/device_store.h"

namespace servecore::bind {
namespace {

const Key& key_in(const Store& store, py::handle key) { return key_from(key, store.id()).key; }

// The key's digest without its epoch, followed by the request bytes that a local lookup compares.
py::bytes portable_key(const cuda::DeviceStore& store, py::handle given) {
  const Key& key = key_in(store, given);
  Writer out;
  out.put_plain(with_epoch(key.digest, key.stamp.epoch));
  out.put(key.request);
  return as_text(out.bytes());
}

// Returns the NameIds of the key's scope. Returns None if any of them has been invalidated, or if
// `latest` is given and is no longer the store's latest epoch.
py::object valid_scope(cuda::DeviceStore& store, py::handle given, std::optional<Epoch> latest) {
  const Stamp& stamp = key_in(store, given).stamp;
  if (!store.is_valid(stamp) || (latest && store.latest_epoch() != latest)) return py::none();
  return py::make_tuple(stamp.scope.model, stamp.scope.version, stamp.scope.function);
}

// Stores an encoded response that came from the remote tier, and recounts `misses` local misses as
// hits.
void insert_encoded(cuda::DeviceStore& store, py::handle given, const py::buffer& flat,
                    std::uint64_t ttl_ns, std::uint64_t cost_ns, std::uint64_t misses) {
  const Key& key = key_in(store, given);
  const HeldBuffer held(flat);
  const Encoded encoded = Encoded::from_flat(held.bytes());
  const bool has_room =
      without_gil_if(held.bytes().size() >= kReleaseGilBytes || store.is_locked(), [&] {
        store.count_as_hits(key.stamp, misses, cost_ns);
        Store::Reservation reservation =
            store.reserve(key, encoded.head.size(), encoded.body.size());
        if (!reservation.pin) return reservation.held;
        copy_bytes(encoded.head, reservation.pin.head().data());
        copy_bytes(encoded.body, reservation.pin.body().data());
        store.publish(key, std::move(reservation.pin), {.ttl_ns = ttl_ns, .cost_ns = cost_ns});
        return true;
      });
  if (!has_room) log_if_too_large(store, key, encoded.head.size(), encoded.body.size());
}

// Shortens `data` to what the MAC signs: its length, the NH sums of its whole blocks, and the
// remaining bytes.
py::object nh_compress(const py::buffer& data, const py::bytes& key) {
  if (contents(key).size() != kNhKeyBytes) throw py::value_error("an NH key has 4096 bytes");
  const HeldBuffer held(data);
  const std::uint64_t size = held.bytes().size();
  const Bytes rest = held.bytes().last(size % kNhBlockBytes);
  const std::size_t rest_at = sizeof size + (size / kNhBlockBytes * kNhSumBytes);
  py::object compressed =
      own(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(rest_at + rest.size())));
  auto* out = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(compressed.ptr()));
  std::memcpy(out, &size, sizeof size);
  const Bytes secret = contents(key);
  without_gil_if_large(size, [&] { nh(held.bytes(), secret.data(), out + sizeof size); });
  copy_bytes(rest, out + rest_at);
  return compressed;
}

}  // namespace

void init_remote(py::module_& module) {
  module.def("portable_key", &portable_key);
  module.def("valid_scope", &valid_scope);
  module.def("insert_encoded", &insert_encoded);
  module.def("nh_compress", &nh_compress);
  module.attr("NH_KEY_BYTES") = kNhKeyBytes;
  module.def("count_error", [](cuda::DeviceStore& store, py::handle key) {
    store.count(key_in(store, key).stamp, &Counters::errors, 1);
  });
  module.def("log_too_large", [](cuda::DeviceStore& store, py::handle key, const py::str& cause) {
    log_too_large(store, key_in(store, key).stamp, printable(cause));
  });
  module.def("log_unreadable", [](cuda::DeviceStore& store, py::handle key, const py::str& cause) {
    log_unreadable(store, key_in(store, key).stamp, printable(cause));
  });
  module.def("count_lookup_time", [](cuda::DeviceStore& store, py::handle key, std::uint64_t ns) {
    store.count(key_in(store, key).stamp, &Counters::lookup_ns, ns);
  });
}

}  // namespace servecore::bind
