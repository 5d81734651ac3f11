#include "core/replay.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "core/store.h"

namespace servecore {
namespace {

// The trace has its own clock, so an entry's head holds the time at which it expires.
using Expiry = std::uint64_t;

// Always the same, so that a replay can be repeated.
Secret fixed_secret() {
  Secret secret;
  std::mt19937 random(0);  // NOLINT(*-random-generator-seed,cert-*)
  std::ranges::generate(secret, [&] { return static_cast<std::byte>(random()); });
  return secret;
}

bool hits(Store& store, const Key& key, const TraceRecord& request) {
  Expiry expiry = 0;
  if (const Pin pin = store.find(key, {})) std::memcpy(&expiry, pin.head().data(), sizeof expiry);
  if (expiry > request.at_ms) return true;
  if (expiry != 0) store.erase(key);
  return false;
}

void insert(Store& store, const Key& key, const TraceRecord& request, double shrink) {
  constexpr std::size_t kBeforeBody = Entry::body_offset(0, sizeof(Expiry));
  const std::size_t bytes = std::lround(request.granules / shrink) * kGranule;
  Pin pin = store.reserve(key, sizeof(Expiry), std::max(bytes, kBeforeBody) - kBeforeBody).pin;
  if (!pin) return;
  const Expiry expiry = request.ttl_ms == 0 ? UINT64_MAX : Expiry{request.at_ms} + request.ttl_ms;
  std::memcpy(pin.head().data(), &expiry, sizeof expiry);
  store.publish(key, std::move(pin),
                {.cost_ns = static_cast<std::uint64_t>(request.cost_ns),
                 .cost_is_stated = request.cost_is_stated != 0});
}

}  // namespace

Misses replay(std::span<const TraceRecord> trace, std::size_t store_bytes, const PolicyType& policy,
              double shrink) {
  Store store(store_bytes, fixed_secret(), 0, {}, policy);
  Misses misses;
  for (const TraceRecord& request : trace) {
    const NameId model = request.model * 0x9E3779B1U;
    const Key key{.digest = store.digest(std::as_bytes(std::span(&request.key, 1))),
                  .request = {},
                  .stamp = store.stamp({.model = model, .version = model, .function = model})};
    if (hits(store, key, request)) continue;
    ++misses.count;
    misses.cost_ns += request.cost_ns;
    insert(store, key, request, shrink);
  }
  return misses;
}

}  // namespace servecore
