// A full shared store, as seen by the process that survives a kill. That process holds two borrowed
// views and a reservation. Every fixture has the same layout, so one can take a copy of another's
// bytes.
#pragma once

#include <bitset>
#include <deque>
#include <vector>

#include "fixtures.h"

class SharedStoreFixture {
 public:
  static constexpr std::uint64_t kEntries = 18;
  static constexpr std::uint64_t kNew = kEntries;  // a request that has no entry
  static constexpr std::uint64_t kViewed = 4;      // the survivor has a view of it
  static constexpr std::uint64_t kErased = 10;     // viewed too, but erased from the index
  static constexpr std::uint64_t kReserved = 100;

  // Either policy leaves the same room for entries.
  static std::size_t size() { return (36 * kKiB) + (test_policy->table_bytes(40 * kKiB) & ~63U); }

  SharedStoreFixture() : store_(size(), test_secret(), 0, {.fd = file_.fd}, *test_policy) {
    Request::share_a_bucket = true;
    // Fill every set of the epoch table, so that each further invalidation must forget a name.
    for (NameId name = 1; name <= 64; ++name) store_.invalidate(name * 0x9E3779B1U);
    for (std::uint64_t number = 0; number < kEntries; ++number) {
      CHECK(requests_.emplace_back(store_, number)
                .put(700 + (number % 5 * 100), {.ttl_ns = number % 2 << 50U}));
    }
    for (const std::uint64_t number : {kViewed, kErased}) {
      views_.emplace_back(requests_[number].get(true), requests_[number].filler());
      CHECK(views_.back().first.lent());
    }
    CHECK(store_.erase(requests_[kErased].key));
    store_.invalidate(Request::model_of(2));  // leaves stale entries for a sweep
    reservation_ = store_.reserve(reserved_.emplace(store_, kReserved).key, 3, 500).pin;
    CHECK(reservation_);
    std::ranges::fill(reservation_.head(), reserved_->filler());
    std::ranges::fill(reservation_.body(), reserved_->filler());
  }

  [[nodiscard]] Store attach() const {
    return {size(), test_secret(), 0, {.fd = file_.fd, .is_new = false}, *test_policy};
  }

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {store_.region().data(), store_.region().size()};
  }

  // Makes this store what `other` would be if the child were killed now. The kernel would drop the
  // child's byte locks, and this fixture's file never had those.
  void copy_as_if_killed(const SharedStoreFixture& other) {
    std::ranges::copy(other.bytes(), bytes().begin());
  }

  // Which entries hit. If the child has the lock, the lookups must not have taken it over, so they
  // found what they would find while the child was merely stopped.
  using Hits = std::bitset<kEntries>;
  Hits hits() {
    const std::uint32_t lock = store_.state().header().lock;
    Hits found;
    for (std::uint64_t number = 0; number < kEntries; ++number) found[number] = has(number);
    CHECK(store_.state().header().lock == lock);
    return found;
  }

  void recover() { const RequiredLockGuard lock(store_.lock()); }

  [[nodiscard]] Epoch latest_epoch() const { return store_.latest_epoch(); }

  // Whether a key that the survivor made before the child started is still valid.
  bool is_valid(std::uint64_t number) { return store_.is_valid(requests_[number].key.stamp); }
  bool has(std::uint64_t number) { return static_cast<bool>(Request(store_, number).get()); }

  // Checks that the store is consistent and fully usable. This destroys its contents.
  void check_survivor() {
    recover();
    check();
    // Get() checks each hit's bytes.
    for (std::uint64_t number = 0; number <= kNew; ++number) has(number);
    CHECK(!is_valid(2) && !requests_[kErased].get());
    for (Request& request : requests_) {
      if (!store_.is_valid(request.key.stamp)) CHECK(!request.get() && !request.put(1));
    }

    const bool admissible = store_.is_valid(reserved_->key.stamp);
    CHECK(Request::is_filled_with(reservation_, reserved_->filler()));
    CHECK(store_.publish(reserved_->key, std::move(reservation_), {}) == admissible);
    CHECK(static_cast<bool>(reserved_->get()) == admissible);
    for (std::uint64_t number = 200; number < 240; ++number) {
      Request request(store_, number);
      CHECK(request.put(300 + (number % 7 * 200)) && request.get());
    }
    check();

    views_.clear();
    const std::size_t all = store_.state().heap().granules() * kGranule;
    Request whole(store_, 300);
    CHECK(whole.put(all - Entry::body_offset(whole.key.request.size(), 3)));
    check_no_pin_record_is_lost(whole);
    CHECK(store_.evict(2) == 1 && store_.stats({}).used_bytes == 0);
    check();
  }

 private:
  void check() {
    check_invariants(store_);
    for (const auto& [view, filler] : views_) CHECK(Request::is_filled_with(view, filler));
  }

  void check_no_pin_record_is_lost(const Request& request) {
    std::vector<Pin> pins;
    while (Pin pin = store_.find(request.key, {})) pins.push_back(std::move(pin));
    CHECK(store_.state().pins().full() && pins.size() > store_.state().pins().records().size());
    check();
  }

  MemoryFile file_{size()};
  Store store_;
  std::deque<Request> requests_;
  std::vector<std::pair<Pin, std::byte>> views_;
  std::optional<Request> reserved_;
  Pin reservation_;
};
