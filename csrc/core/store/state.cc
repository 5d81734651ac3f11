#include "core/store/state.h"

#include <algorithm>
#include <random>
#include <span>
#include <utility>

#include "core/store/trace_ring.h"

namespace servecore {

// Where each table lies in the region. The tables scale with the region, so that a small cache is
// not all bookkeeping. The index has a way for every 171 bytes, which is less than the smallest
// entry.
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

  Layout(std::size_t bytes, std::size_t arena_bytes, const PolicyType& policy_type, bool shared)
      : journal{.begin = granules_for(sizeof(Header)), .count = shared ? 1U : 0U},
        epochs{.begin = journal.end(), .count = std::max<std::size_t>(bytes >> 17U, 4)},
        name_counts{.begin = epochs.end(), .count = epochs.count},
        models{.begin = name_counts.end(), .count = ModelStatsTable::slots_for(bytes)},
        model_names{.begin = models.end(), .count = shared ? models.count : 0},
        pins{.begin = model_names.end(),
             .count = std::clamp<std::size_t>(bytes >> 12U, 128, 65535)},
        readers{.begin = pins.end(),
                .count = std::clamp<std::size_t>(bytes >> (shared ? 15U : 17U), 2, 1024)},
        policy{.begin = readers.end(), .count = policy_type.table_bytes(bytes)},
        index{.begin = policy.end(), .count = bytes >> 11U},
        arena_lists{.begin = index.end(), .count = arena_bytes == 0 ? 0U : 1U},
        arena_end(arena_lists.end() + static_cast<Ref>(arena_bytes / kArenaGranule)),
        end(static_cast<Ref>(std::min<std::size_t>(bytes / kGranule, Tag::kInUse))) {}

  Table<Journal> journal;
  Table<Epochs::Set> epochs;
  Table<NameCounts::Cell> name_counts;
  Table<ModelStatsTable::Slot> models;
  Table<ModelNames::Name> model_names;
  Table<PinTable::Record> pins;
  Table<Reader> readers;
  Table<std::byte> policy;
  Table<Index::Bucket> index;
  Table<FreeLists> arena_lists;
  Ref arena_end;
  Ref end;
};

StoreState::StoreState(const Region& region, std::size_t arena_bytes, const PolicyType& policy,
                       bool format)
    : StoreState(region, Layout(region.size(), arena_bytes, policy, region.fd() >= 0), policy) {
  if (!format) return;
  std::random_device random;
  header_->store_id = std::uniform_int_distribution<std::uint64_t>()(random);
  heap_.format(heap_.begin());
  if (arena_) arena_->format(arena_->begin());
  base_.commit();
}

StoreState::StoreState(const Region& region, const Layout& layout, const PolicyType& policy)
    : journal_(layout.journal.count == 0 ? nullptr : layout.journal.in(region.base()).data()),
      base_(region.data(), journal_),
      header_(&base_.at<Header>(0)),
      epochs_(layout.epochs.in(base_)),
      name_counts_(base_, layout.name_counts.in(base_)),
      models_(layout.models.in(base_)),
      model_names_(layout.model_names.in(base_)),
      pins_(base_, header_->pins, layout.pins.in(base_)),
      readers_(header_->readers_used, layout.readers.in(base_)),
      index_(base_, layout.index.in(base_)),
      expiry_(base_, header_->expiry),
      retired_(base_, header_->retired),
      policy_(policy.attach(*this, region.size(), layout.policy.in(base_).data())),
      heap_(header_->free_lists, base_, layout.arena_end, layout.end) {
  for (FreeLists& lists : layout.arena_lists.in(base_)) {
    arena_.emplace(lists, base_, layout.arena_lists.end(), layout.arena_end);
  }
}

[[gnu::noinline]] Epoch StoreState::epoch_of(const Scope& scope) const {
  return std::max(header_->cleared_at.load(), epochs_.of(scope));
}

// `latest_epoch` rises last. A reader that has seen the new value also sees the name's new epoch.
void StoreState::advance_epoch(std::optional<NameId> name) {
  const Epoch epoch = ++header_->issued_epoch;
  if (name) {
    epochs_.advance(*name, epoch);
  } else {
    header_->cleared_at = epoch;
  }
  header_->latest_epoch = epoch;
}

void StoreState::recover() {
  journal_->roll_back();
  header_->latest_epoch = header_->issued_epoch.load();
}

void StoreState::use(std::span<const Ref> refs) {
  policy_->use(refs);
  if (use_set_) {
    for (const Ref ref : refs) {
      if (ref != kNone) use_set_->add(entry(ref).digest);
    }
  }
  if (header_->trace != kNone) [[unlikely]]
    trace(refs, false);
}

[[gnu::noinline]] void StoreState::trace(std::span<const Ref> refs, bool cost_is_stated) {
  TraceRing ring(entry(header_->trace));
  const std::uint64_t now = now_ns();
  for (const Ref ref : refs) {
    if (ref == kNone) continue;
    ring.add(entry(ref), cost_is_stated, now,
             [&] { return static_cast<std::uint32_t>(bytes_of(ref) / kGranule); });
  }
}

void StoreState::trace_to(Ref ring) {
  base_.set(header_->trace, ring);
  base_.commit();
}

[[gnu::noinline]] void StoreState::drain(Reader& reader) {
  reader.drain([&](std::span<const Ref> uses) { use(uses); });
}

void StoreState::drain_all() {
  for (Reader& reader : readers_.active()) drain(reader);
}

Ref StoreState::allocate(Ref hole, std::uint32_t granules) {
  Entry& allocated = entry(heap_.take(hole, granules));
  allocated.pins = 0;
  allocated.state = Entry::State::kUnlisted;
  allocated.arena_block = kNone;
  return hole;
}

void StoreState::allocate_in_arena(Ref ref, Ref hole, std::uint32_t granules) {
  entry(ref).arena_block = arena().take(hole, granules);
  owner_of(hole) = ref;
}

Ref StoreState::release_in_arena(Ref ref) {
  const Ref block = std::exchange(entry(ref).arena_block, kNone);
  return block == kNone ? kNone : arena().release(block);
}

std::uint32_t StoreState::pin(Ref ref, PinTable::Holder holder) {
  if (entry(ref).pins == 0) count_held(ref, 1);
  base_.add(entry(ref).pins, 1);
  const std::uint32_t slot = pins_.add(ref, holder);
  base_.commit();
  return slot;
}

StoreState::Holes StoreState::unpin(std::uint32_t slot) {
  const Ref ref = pins_.remove(slot);
  base_.add(entry(ref).pins, -1);
  Holes holes;
  if (entry(ref).pins == 0) {
    count_held(ref, -1);
    if (!entry(ref).is_listed()) holes = free_or_retire(ref);
  }
  base_.commit();
  return holes;
}

bool StoreState::free_retired() {
  bool any = false;
  for (Ref next = retired_.oldest(); next != kNone;) {
    const Ref ref = std::exchange(next, entry(next).by_model.newer);
    if (!readers_release(ref)) continue;
    retired_.remove(ref);
    count_held(ref, -1);
    free(ref);
    base_.commit();
    any = true;
  }
  return any;
}

void StoreState::list(Ref ref, bool cost_is_stated) {
  Entry& added = entry(ref);
  Counters& model = counters(added.model_slot);
  base_.set(added.state, Entry::State::kListed);
  base_.add(model.inserts, 1);
  base_.add(model.entries, 1);
  base_.add(model.used_bytes, bytes_of(ref));
  entries_of(added.model_slot).push(ref);
  name_counts_.add(added);
  expiry_.add(ref);
  policy_->add(ref, cost_is_stated);
  index_.insert(ref);
  base_.commit();
  if (header_->trace != kNone) [[unlikely]]
    trace({&ref, 1}, cost_is_stated);
}

StoreState::Holes StoreState::evict(Ref ref) {
  Counters& model = counters(entry(ref).model_slot);
  const bool expired = entry(ref).is_expired();
  base_.add(expired ? model.expirations : model.evictions, 1);
  return unlist(ref, !expired);
}

void StoreState::sweep_one(std::uint16_t model_slot) {
  ModelList entries = entries_of(model_slot);
  const Ref ref = entries.oldest();
  if (entry(ref).epoch == epoch_of(entry(ref).scope)) {
    entries.renew(ref);
    base_.commit();
  } else {
    drop(ref);
  }
}

[[gnu::noinline]] StoreState::Holes StoreState::unlist(Ref ref, bool evicted) {
  Entry& dropped = entry(ref);
  Counters& model = counters(dropped.model_slot);
  index_.remove(ref);
  base_.set(dropped.state, Entry::State::kUnlisted);
  base_.add(model.entries, -1);
  base_.add(model.used_bytes, -bytes_of(ref));
  entries_of(dropped.model_slot).remove(ref);
  name_counts_.remove(dropped);
  expiry_.remove(ref);
  policy_->remove(ref, evicted);
  const Holes holes = dropped.pins == 0 ? free_or_retire(ref) : Holes();
  base_.commit();
  return holes;
}

void StoreState::count_held(Ref ref, std::int64_t sign) {
  base_.add(header_->held_blocks, sign);
  base_.add(header_->held_granules, sign * heap_.size_of(ref));
}

bool StoreState::readers_release(Ref ref) {
  return std::ranges::all_of(readers_.active(),
                             [&](Reader& reader) { return reader.release(ref); });
}

StoreState::Holes StoreState::free_or_retire(Ref ref) {
  if (readers_release(ref)) return free(ref);
  base_.set(entry(ref).state, Entry::State::kRetired);
  retired_.push(ref);
  count_held(ref, 1);
  return {};
}

[[gnu::noinline]] StoreState::Holes StoreState::free(Ref ref) {
  if (ref == header_->trace) base_.set(header_->trace, kNone);
  const Ref in_arena = release_in_arena(ref);
  return {.in_heap = heap_.release(ref), .in_arena = in_arena};
}

}  // namespace servecore
