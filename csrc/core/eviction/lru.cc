#include "core/eviction/lru.h"

#include <cstdint>

#include "core/store/state.h"

namespace servecore {
namespace {

class Lru final : public Policy {
 public:
  struct Table {
    ListEnds recency;
    std::uint32_t tick;  // counts uses; it wraps, so compare ages
  };

  Lru(const StoreState& store, Table& table)
      : base_(store.base()),
        index_(store.index()),
        table_(&table),
        recency_(base_, table.recency) {}

  void add(Ref ref, bool /*cost_is_stated*/) override {
    recency_.push(ref);
    entry(ref).used_at = ++table_->tick;
  }

  void remove(Ref ref, bool evicted) override {
    recency_.remove(ref);
    const Ref next = recency_.oldest();
    if (!evicted || next == kNone) return;
    // The next victims are unlikely to be in the CPU's cache. Fetch what evicting them will touch.
    index_.prefetch(entry(next).digest);
    for (Ref line = 0; line < 4; ++line) __builtin_prefetch(&entry(newer(next) + line));
  }

  void use(std::span<const Ref> refs) override {
    // In a large store, each entry and its two neighbours are misses in the CPU's cache.
    for (const Ref ref : refs) __builtin_prefetch(&entry(ref), 1);
    for (const Ref ref : refs) {
      if (ref == kNone) continue;
      __builtin_prefetch(&entry(entry(ref).by_policy.newer), 1);
      __builtin_prefetch(&entry(entry(ref).by_policy.older), 1);
    }
    for (const Ref ref : refs) {
      if (ref != kNone && entry(ref).is_listed()) renew(ref);
    }
  }

  Ref victim(bool unpinned) override {
    const Ref newest = table_->recency.newest;
    while (true) {
      const Ref oldest = recency_.oldest();
      if (oldest == kNone || !unpinned || entry(oldest).pins == 0) return oldest;
      renew(oldest);  // it is in use, and the next search should not pass over it again
      if (oldest == newest) return kNone;
    }
  }

  std::size_t candidates(std::span<Ref> refs) override {
    std::size_t count = 0;
    for (Ref ref = recency_.oldest(); ref != kNone && count < refs.size(); ref = newer(ref)) {
      refs[count++] = ref;
    }
    return count;
  }

  [[nodiscard]] double worth(Ref ref) const override {
    return 1 / (static_cast<double>(table_->tick - entry(ref).used_at) + 1);
  }

  [[nodiscard]] bool worth_adds_up() const override { return false; }

 private:
  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }
  [[nodiscard]] Ref newer(Ref ref) const { return entry(ref).by_policy.newer; }

  void renew(Ref ref) {
    recency_.renew(ref);
    base_.commit();
    entry(ref).used_at = ++table_->tick;
  }

  Base base_;
  Index index_;
  Table* table_;
  EntryList<&Entry::by_policy> recency_;
};

}  // namespace

constexpr PolicyType kLru{.table_bytes = [](std::size_t) { return sizeof(Lru::Table); },
                          .attach = [](const StoreState& store, std::size_t,
                                       std::byte* table) -> std::unique_ptr<Policy> {
                            return std::make_unique<Lru>(store,
                                                         *reinterpret_cast<Lru::Table*>(table));
                          }};

}  // namespace servecore
