#include "core/store/state.h"

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "core/base/clock.h"

namespace servecore {

// Where each table lies in the region. The tables scale with the region, so that a small cache is
// not all bookkeeping. Together they take under 5% of a cache of 1 MiB or more. The index has a way
// for every 171 bytes, which is less than the smallest entry that holds a tensor.
struct StoreState::Layout {
  template <class T>
  struct Table {
    Ref begin;
    std::size_t count;

    [[nodiscard]] Ref end() const {
      return begin + static_cast<Ref>(granules_for(count * sizeof(T)));
    }
    [[nodiscard]] std::span<T> in(Base base) const { return {&base.at<T>(begin), count}; }
  };

  Layout(std::size_t bytes, std::size_t arena_bytes)
      : epochs{.begin = granules_for(sizeof(Header)),
               .count = std::clamp<std::size_t>(bytes >> 17U, 4, 512)},
        models{.begin = epochs.end(), .count = std::clamp<std::size_t>(bytes >> 14U, 16, 4096)},
        pins{.begin = models.end(), .count = std::clamp<std::size_t>(bytes >> 12U, 128, 65536)},
        index{.begin = pins.end(), .count = bytes >> 11U},
        arena_lists{.begin = index.end(), .count = arena_bytes == 0 ? 0U : 1U},
        arena_end(arena_lists.end() + static_cast<Ref>(arena_bytes / kArenaGranule)),
        end(static_cast<Ref>(std::min<std::size_t>(bytes / kGranule, Tag::kInUse))) {}

  Table<Epochs::Set> epochs;
  Table<ModelStatsTable::Slot> models;
  Table<PinTable::Record> pins;
  Table<Index::Bucket> index;
  Table<FreeLists> arena_lists;
  Ref arena_end;
  Ref end;
};

StoreState::StoreState(const Region& region, std::size_t arena_bytes, bool format)
    : StoreState(region.base(), Layout(region.size(), arena_bytes)) {
  if (!format) return;
  std::random_device random;
  header_->store_id = std::uniform_int_distribution<std::uint64_t>()(random);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  if (region.fd() >= 0) {
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  }
  pthread_mutex_init(&header_->mutex, &attributes);
  pthread_mutexattr_destroy(&attributes);
  heap_.reset();
  if (arena_) arena_->reset();
}

StoreState::StoreState(Base base, const Layout& layout)
    : base_(base),
      header_(&base.at<Header>(0)),
      epochs_(layout.epochs.in(base)),
      models_(layout.models.in(base)),
      pins_(header_->pins, layout.pins.in(base)),
      index_(base, layout.index.in(base)),
      recency_(base, header_->recency),
      heap_(header_->free_lists, base, layout.arena_end, layout.end) {
  for (FreeLists& lists : layout.arena_lists.in(base)) {
    arena_.emplace(lists, base, layout.arena_lists.end(), layout.arena_end);
  }
}

std::size_t StoreState::bytes_of(Ref ref) const {
  if (!arena_) return heap_.size_of(ref) * kGranule;
  const Ref block = entry(ref).arena_block;
  return block == kNone ? 0 : arena_->size_of(block) * kArenaGranule;
}

[[gnu::noinline]] StoreState::Holes StoreState::release(Ref ref) {
  const Ref block = entry(ref).arena_block;
  return {.in_heap = heap_.release(ref),
          .in_arena = block == kNone ? kNone : arena().release(block)};
}

[[gnu::noinline]] Epoch StoreState::epoch_of(const Scope& scope) const {
  return std::max(header_->cleared_at, epochs_.of(scope));
}

void StoreState::advance_epoch(std::optional<NameId> name) {
  header_->changing_epochs = true;
  const Epoch epoch = ++header_->latest_epoch;
  if (name) {
    epochs_.advance(*name, epoch);
  } else {
    header_->cleared_at = epoch;
  }
  header_->changing_epochs = false;
}

void StoreState::rebuild() {
  if (header_->changing_epochs) advance_epoch(std::nullopt);
  index_.clear();
  header_->recency = {};
  for (ModelStatsTable::Slot& model : models_.all()) {
    model.entries = {};
    model.counters.entries = model.counters.used_bytes = 0;
  }

  pins_.rebuild();
  std::vector<Ref> pinned;
  for (const PinTable::Record& record : pins_.records()) {
    if (record.holder != 0) pinned.push_back(record.entry);
  }
  for (const Ref ref : pinned) entry(ref).pins = 0;
  for (const Ref ref : pinned) ++entry(ref).pins;
  std::ranges::sort(pinned);
  pinned.erase(std::ranges::unique(pinned).begin(), pinned.end());
  heap_.reset(pinned);
  for (const Ref ref : pinned) entry(ref).listed = false;
  header_->pinned_blocks = static_cast<std::uint32_t>(pinned.size());
  header_->pinned_granules = heap_.granules() - heap_.free_granules();
}

void StoreState::list(Ref ref) {
  Entry& added = entry(ref);
  added.listed = true;
  added.used_at = ++header_->tick;
  index_.insert(ref);
  recency_.push(ref);
  entries_of(added.model_slot).push(ref);
  Counters& model = counters(added.model_slot);
  ++model.entries;
  model.used_bytes += bytes_of(ref);
}

StoreState::Holes StoreState::drop(Ref ref) {
  Entry& dropped = entry(ref);
  dropped.listed = false;
  index_.remove(ref);
  recency_.remove(ref);
  entries_of(dropped.model_slot).remove(ref);
  Counters& model = counters(dropped.model_slot);
  --model.entries;
  model.used_bytes -= bytes_of(ref);
  return dropped.pins == 0 ? release(ref) : Holes();
}

[[gnu::noinline]] StoreState::Holes StoreState::evict(Ref ref) {
  const Entry& evicted = entry(ref);
  Counters& model = counters(evicted.model_slot);
  ++(evicted.expires_ns != 0 && evicted.expires_ns <= now_ns() ? model.expirations
                                                               : model.evictions);
  const Holes holes = drop(ref);
  // The next entries to be evicted are unlikely to be in the CPU's cache. Prefetch what evicting
  // them will touch.
  if (const Ref next = least_recent(); next != kNone) {
    index_.prefetch(entry(next).digest);
    const auto* after_next = &base_.at<std::byte>(entry(next).by_recency.newer);
    for (std::size_t line = 0; line < 4; ++line) __builtin_prefetch(after_next + (line * kGranule));
  }
  return holes;
}

}  // namespace servecore
