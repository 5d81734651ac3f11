#include "bind/tiers/lookup.h"

#include <algorithm>
#include <chrono>

#include "bind/cache/key.h"
#include "bind/cache/model_log.h"
#include "bind/codec/decoder.h"
#include "bind/python/gil.h"

namespace servecore::bind {
namespace {

// Takes the next sealed value off the front of `rest`. Returns false if there is no whole one.
bool take_value(Bytes& rest, SealedHeader& header, Bytes& encoding) {
  if (rest.size() < sizeof header) return false;
  std::memcpy(&header, rest.data(), sizeof header);
  if (header.version != SealedHeader::kVersion || header.size > rest.size() - sizeof header) {
    return false;
  }
  encoding = rest.subspan(sizeof header, header.size);
  rest = rest.subspan(sizeof header + header.size);
  return true;
}

// If the clock was set back to before the value was written, its age is unknown, so it has expired.
std::int64_t time_left(const SealedHeader& header, std::int64_t now) {
  if (header.written_ns < 0 || header.written_ns > now) return 0;
  return static_cast<std::int64_t>(header.ttl_ns - (now - header.written_ns));
}

}  // namespace

std::int64_t wall_clock_ns() {
  const auto since_1970 = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_1970).count();
}

TierLookup::TierLookup(std::shared_ptr<TierCodec> tier, std::span<const py::object> keys)
    : tier_(std::move(tier)), log_position_(tier_->store->log_position()), started_ns_(now_ns()) {
  if (keys.empty()) throw py::value_error("a lookup needs a key");
  wanted_.reserve(keys.size());
  for (const py::object& given : keys) {
    const Key& key = key_from(given, tier_->store->id()).key;
    wanted_.push_back({.owner = given,
                       .key = &key,
                       .name = tier_->sealer.name(UseSet::id_of(key.digest)),
                       .found = {}});
  }
}

TierLookup::Wanted* TierLookup::find(std::int64_t name) {
  if (next_ < wanted_.size() && wanted_[next_].name == name) return &wanted_[next_++];
  if (by_name_.empty()) {
    for (std::size_t i = 0; i < wanted_.size(); ++i) by_name_.emplace_back(wanted_[i].name, i);
    std::ranges::sort(by_name_);
  }
  const auto found = std::ranges::lower_bound(by_name_, std::pair(name, std::size_t{0}));
  if (found == by_name_.end() || found->first != name) return nullptr;
  next_ = found->second + 1;
  return &wanted_[found->second];
}

bool TierLookup::verify(Wanted& wanted, const SealedHeader& header, Bytes encoding, Bytes tokens,
                        std::int64_t left_ns) const {
  const Digest mac = tier_->sealer.sign(*wanted.key, header, encoding);
  if (((mac.low ^ header.mac.low) | (mac.high ^ header.mac.high)) != 0) return false;
  if (wanted.found || !same_bytes(header.tokens, tokens)) return true;
  if (header.ttl_ns != 0 && left_ns <= 0) return true;
  const std::uint64_t ttl_ns = std::min<std::uint64_t>(header.ttl_ns, left_ns);
  wanted.found = {
      .key = wanted.owner,
      .encoding = encoding,
      .lifetime = {.ttl_ns = ttl_ns, .cost_ns = static_cast<std::uint64_t>(header.cost_ns)}};
  return true;
}

std::uint64_t TierLookup::open_all(const py::bytes& values, const py::bytes& tokens) {
  Bytes rest = contents(buffers_.emplace_back(values));
  const Bytes expected = contents(tokens);
  return without_gil_if_large(rest.size(), [&] {
    const std::int64_t now = wall_clock_ns();
    std::uint64_t count = 0;
    SealedHeader header{};
    for (Bytes encoding; take_value(rest, header, encoding);) {
      Wanted* wanted = find(header.name);
      if (!wanted || !verify(*wanted, header, encoding, expected, time_left(header, now))) ++count;
    }
    return count + (rest.empty() ? 0 : 1);
  });
}

std::uint64_t TierLookup::open(std::size_t index, const py::bytes& value, const py::bytes& tokens,
                               std::int64_t left_ns) {
  Wanted& wanted = wanted_.at(index);
  Bytes rest = contents(buffers_.emplace_back(value));
  const Bytes expected = contents(tokens);
  const bool is_intact = without_gil_if_large(rest.size(), [&] {
    SealedHeader header{};
    Bytes encoding;
    return take_value(rest, header, encoding) && rest.empty() &&
           verify(wanted, header, encoding, expected, left_ns);
  });
  return is_intact ? 0 : 1;
}

void TierLookup::count_errors(std::uint64_t count) {
  tier_->errors += count;
  tier_->store->count(stamp(), &Counters::errors, count);
}

void TierLookup::insert(const Key& key, const Found& found, std::uint64_t misses) {
  cuda::DeviceStore& store = *tier_->store;
  const Encoded encoded = Encoded::from_flat(found.encoding);
  Store::Lifetime lifetime = found.lifetime;
  if (lifetime.ttl_ns == 0) lifetime.ttl_ns = tier_->default_ttl_ns;
  ++tier_->hits;
  const bool has_room =
      without_gil_if(found.encoding.size() >= kReleaseGilBytes || store.is_locked(), [&] {
        store.count_as_hits(key.stamp, misses, lifetime.cost_ns);
        store.note_use(key);
        Store::Reservation reservation =
            store.reserve(key, encoded.head.size(), encoded.body.size());
        if (!reservation.pin) return reservation.held;
        copy_bytes(encoded.head, reservation.pin.head().data());
        copy_bytes(encoded.body, reservation.pin.body().data());
        // A deletion that was replayed since the fetch may have been of this very key.
        store.publish(key, std::move(reservation.pin), lifetime, log_position_);
        return true;
      });
  // With a disk, which is when there is a log, an entry need not fit in memory.
  if (!has_room && log_position_ == 0)
    log_if_too_large(store, key, encoded.head.size(), encoded.body.size());
  if (started_ns_ != 0) {
    store.count(key.stamp, &Counters::lookup_ns, now_ns() - std::exchange(started_ns_, 0));
  }
}

py::list TierLookup::kept() const {
  py::list values;
  for (const Wanted& wanted : wanted_) {
    if (!wanted.found) continue;
    const auto& [key, encoding, lifetime] = *wanted.found;
    values.append(
        py::make_tuple(key, py::bytes(as_text(encoding)), lifetime.ttl_ns, lifetime.cost_ns));
  }
  return values;
}

}  // namespace servecore::bind
