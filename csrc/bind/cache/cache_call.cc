#include "bind/cache/cache_call.h"

#include <algorithm>

#include "bind/cache/lease.h"
#include "bind/python/gil.h"

namespace servecore::bind {
namespace {

double ns_from(PyObject* seconds, const char* option) {
  if (PyBool_Check(seconds) || !PyNumber_Check(seconds)) {
    throw py::type_error(std::string(option) + " must be a number of seconds or None, not " +
                         type_name(seconds));
  }
  return py::float_(keep(seconds)).cast<double>() * 1e9;
}

std::uint64_t cost_from(PyObject* seconds) {
  constexpr double kMaxNs = 1e15;
  const double ns = ns_from(seconds, "cost");
  if (!(ns >= 0 && ns <= kMaxNs)) {
    throw py::value_error("cost must be from 0 to 1,000,000 seconds, not " +
                          std::string(py::str(seconds)));
  }
  return static_cast<std::uint64_t>(ns);
}

}  // namespace

std::uint64_t ttl_from(PyObject* seconds, std::uint64_t fallback) {
  if (seconds == nullptr || seconds == Py_None) return fallback;
  const double ns = ns_from(seconds, "ttl");
  if (!(ns > 0)) {
    throw py::value_error("ttl must be more than 0 seconds, not " + std::string(py::str(seconds)));
  }
  constexpr double kUnlimitedNs = 4e18;  // over a century
  return ns >= kUnlimitedNs ? 0 : std::max<std::uint64_t>(static_cast<std::uint64_t>(ns), 1);
}

template <class Operation>
[[gnu::always_inline]] inline auto CacheCall::timed(TimingSampler& sampler, const Stamp& stamp,
                                                    std::uint64_t Counters::* counter,
                                                    Operation operation) {
  const std::uint64_t weight = sampler.weight();
  const std::uint64_t start = weight == 0 ? 0 : now_ns();
  auto result = operation();
  if (weight != 0) [[unlikely]]
    store_->count(stamp, counter, (now_ns() - start) * weight);
  return result;
}

py::object CacheCall::get(const Key& key, Store::Lookup lookup) {
  return timed(thread_->lookups, key.stamp, &Counters::lookup_ns,
               [&] { return fetch(key, lookup); });
}

[[gnu::always_inline]] inline py::object CacheCall::fetch(const Key& key, Store::Lookup lookup) {
  const bool is_slow =
      key.request.size() >= kReleaseGilBytes || (lookup.lend && store_->is_locked());
  Pin own_pin = without_gil_if(is_slow, [&] { return store_->find(key, lookup); });
  if (!own_pin) return {};
  const py::object lease =
      own_pin.lent() ? new_lease(std::move(own_pin), cache_->store_owner()) : py::object();
  const Pin& pin = lease ? pin_of(lease) : own_pin;
  const Encoded encoded{.head = pin.head(), .body = pin.body()};
  py::object response;
  if (!try_read(key, [&] {
        response = encoded.has_device_part() ? read_with_device(pin, lease)
                                             : Decoder(encoded, lease).whole();
      })) {
    store_->retract(key, pin, lookup);
  }
  return response;
}

[[gnu::noinline]] py::object CacheCall::read_with_device(const Pin& pin, py::handle lease) {
  DeviceReads reads(*store_);
  py::object response = Decoder(reads.open(pin), lease).whole();
  reads.keep(pin);
  reads.finish();
  return response;
}

bool CacheCall::insert(const Insertion& insertion, Store::Lifetime lifetime) {
  const auto& [key, response] = insertion;
  const std::size_t head_size = response->head_size();
  const std::size_t body_size = response->body_size(false);
  const bool is_large = key.request.size() + head_size + body_size >= kReleaseGilBytes;
  return without_gil_if(is_large || store_->is_locked(), [&] {
    Store::Reservation reservation = store_->reserve(insertion.key, head_size, body_size);
    if (!reservation.pin) return reservation.held;
    insertion.response->write(reservation.pin.head().data(), reservation.pin.body().data());
    return store_->publish(insertion.key, std::move(reservation.pin), lifetime);
  });
}

// Passes the tiers each response that the local store does not already hold. Returns whether the
// disk took them.
[[gnu::noinline]] bool CacheCall::write_to_tiers(py::handle tiers,
                                                 std::span<const Insertion> insertions,
                                                 Store::Lifetime lifetime) {
  const auto max_size = tiers.attr("max_size").cast<std::size_t>();
  py::list keys;
  py::list encodings;
  for (const auto& [key, response] : insertions) {
    if (store_->find(key, kUncounted)) continue;
    const py::object owned = new_key(key, cache_->store_id);
    if (const std::size_t size = response->head_size() + response->body_size(true);
        size > max_size) {
      tiers.attr("refuse")(owned, size);
      continue;
    }
    keys.append(owned);
    encodings.append(response->flat());
  }
  return !keys.empty() &&
         tiers.attr("write")(keys, encodings, lifetime.ttl_ns, lifetime.cost_ns).cast<bool>();
}

[[gnu::cold, gnu::noinline]] void CacheCall::log_oversized(
    std::span<const Insertion> insertions) const {
  const bool in_arena = store_->has_arena();
  for (const auto& [key, response] : insertions) {
    log_if_too_large(*store_, key, response->head_size(), response->body_size(!in_arena),
                     in_arena ? response->device_size() : 0);
  }
}

// Returns how many of the keys now have a response in the store or on the disk. Requires: at least
// one insertion, and all of the same model.
std::size_t CacheCall::put(std::span<const Insertion> insertions, Store::Lifetime lifetime) {
  const Stamp& stamp = insertions.front().key.stamp;
  bool is_on_disk = false;
  const std::size_t stored = timed(cache_->this_thread().inserts, stamp, &Counters::insert_ns, [&] {
    if (const py::handle tiers = cache_->tiers()) [[unlikely]]
      is_on_disk = write_to_tiers(tiers, insertions, lifetime);
    const auto on_device = [](const Insertion& one) {
      return !one.response->device_buffers().empty();
    };
    if (store_->has_readers() || std::ranges::any_of(insertions, on_device)) [[unlikely]] {
      return without_gil([&] { return insert_all(*store_, insertions, lifetime); });
    }
    std::size_t held = 0;
    for (const Insertion& insertion : insertions) held += insert(insertion, lifetime) ? 1 : 0;
    return held;
  });
  if (is_on_disk) return insertions.size();
  if (stored < insertions.size()) [[unlikely]]
    log_oversized(insertions);
  return stored;
}

bool CacheCall::put(const KeyObject& key, PyObject* response, std::uint64_t ttl_ns,
                    PyObject* cost) {
  const bool is_stated = cost != nullptr && cost != Py_None;
  const Store::Lifetime lifetime{.ttl_ns = ttl_ns,
                                 .cost_ns = is_stated ? cost_from(cost) : key.cost_ns(),
                                 .cost_is_stated = is_stated};
  ResponseEncoder encoder;
  encoder.tree(response, [] { return "response"; });
  const Insertion insertion{.key = key.key, .response = &encoder};
  return put({&insertion, 1}, lifetime) == 1;
}

}  // namespace servecore::bind
