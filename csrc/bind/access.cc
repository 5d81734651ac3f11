#include "bind/access.h"

#include <algorithm>

#include "bind/gil.h"
#include "bind/lease.h"

namespace servecore::bind {

std::uint64_t ttl_from(PyObject* seconds, std::uint64_t fallback) {
  if (seconds == nullptr || seconds == Py_None) return fallback;
  if (PyBool_Check(seconds) || !PyNumber_Check(seconds)) {
    throw py::type_error("ttl must be a number of seconds or None, not " + type_name(seconds));
  }
  const double ns = py::float_(keep(seconds)).cast<double>() * 1e9;
  if (!(ns > 0)) {
    throw py::value_error("ttl must be more than 0 seconds, not " + std::string(py::str(seconds)));
  }
  constexpr double kForever = 4e18;  // over a century
  return ns >= kForever ? 0 : std::max<std::uint64_t>(static_cast<std::uint64_t>(ns), 1);
}

template <class Operation>
auto Access::timed(Sampler& sampler, const Stamp& stamp, std::uint64_t Counters::* counter,
                   Operation operation) {
  const std::uint64_t weight = sampler.weight();
  const std::uint64_t start = weight == 0 ? 0 : now_ns();
  auto result = operation();
  if (weight != 0) [[unlikely]]
    store_->add_time(stamp, counter, (now_ns() - start) * weight);
  return result;
}

py::object Access::get(const Key& key, Store::Lookup lookup) {
  return timed(cache_->lookups, key.stamp, &Counters::lookup_ns,
               [&] { return fetch(key, lookup); });
}

py::object Access::fetch(const Key& key, Store::Lookup lookup) {
  Pin own_pin = work_on(key.request.size(), [&] { return store_->find(key, lookup); });
  if (!own_pin) return {};
  const py::object lease = own_pin.lent() ? new_lease(std::move(own_pin), owner_) : py::object();
  const Pin& pin = lease ? pin_of(lease) : own_pin;
  py::object response;
  if (!readable([&] { response = Decoder({pin.head(), pin.body()}, lease).whole(); })) {
    store_->retract(key, pin, lookup);
  }
  return response;
}

template <class Fill>
bool Access::insert(const Key& key, std::size_t head_size, std::size_t body_size,
                    Store::Lifetime lifetime, Fill fill) {
  return timed(cache_->inserts, key.stamp, &Counters::insert_ns, [&] {
    return work_on(key.request.size() + head_size + body_size, [&] {
      Store::Reservation room = store_->reserve(key, head_size, body_size);
      if (!room.pin) return room.held;
      fill(room.pin.head().data(), room.pin.body().data());
      return store_->publish(key, std::move(room.pin), lifetime);
    });
  });
}

bool Access::put(const KeyObject& key, PyObject* response, std::uint64_t ttl_ns) {
  const Store::Lifetime lifetime{.ttl_ns = ttl_ns,
                                 .cost_ns = key.missed_ns == 0 ? 0 : now_ns() - key.missed_ns};
  ResponseEncoder encoder;
  encoder.tree(response, [] { return "response"; });
  return insert(key.key, encoder.head().size(), encoder.body_size(), lifetime,
                [&](std::byte* head, std::byte* body) { encoder.write(head, body); });
}

bool Access::put(const Key& key, const Encoded& response, Store::Lifetime lifetime) {
  return insert(key, response.head.size(), response.body.size(), lifetime,
                [&](std::byte* head, std::byte* body) {
                  copy_bytes(response.head, head);
                  copy_bytes(response.body, body);
                });
}

}  // namespace servecore::bind
