// An entry is worth its hit density, times its cost, divided by its size. The density comes from a
// life table for each class of keys, and a key's class is how often it has been used. Keys stay on
// as ghosts, so the tables also learn from uses that the cache was too small to hit.
//
// To evict, take the least worth in a sample. Entries are spread over several circular lists, and
// a sample is the entry under each list's hand, plus the newest few. The hands then move on. So
// every entry is looked at regularly, and the next sample can be prefetched.
//
// The table in the region is:   | State | life tables | typical costs | ghosts |
//
// Only the lists go through the journal. The rest is estimates, for which any state is valid.
#include "core/eviction/learned.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <utility>

#include "core/eviction/cost_estimates.h"
#include "core/eviction/ghosts.h"
#include "core/eviction/life_table.h"
#include "core/store/state.h"

namespace servecore {
namespace {

constexpr std::size_t kLists = 28;
constexpr std::size_t kNewest = 4;

// The classes are of keys used 1, 2, 3, 4, 5 to 7, 8 to 15, 16 to 40, and more times.
constexpr std::size_t kClasses = 8;
constexpr std::uint8_t kMaxUses = 41;

constexpr auto kClassOfUses = [] {
  std::array<std::uint8_t, 256> classes{};
  for (const unsigned least : {2, 3, 4, 5, 8, 16, 41}) {
    for (unsigned uses = least; uses < classes.size(); ++uses) ++classes[uses];
  }
  return classes;
}();

// Gives three or four ghosts for each entry of 1.5 kB.
constexpr std::size_t kBytesPerGhostByte = 64;

// The first insert after so many requests recomputes the densities. Small caches do so sooner.
constexpr std::uint32_t kMinPeriod = 32;
constexpr std::uint32_t kMaxPeriod = 256;

// What the life tables have seen fades over this many requests for each entry.
constexpr float kMemory = 25;

// Scales the chance of a use that a class is presumed to have at ages where none was seen.
constexpr float kPriorHazard = 0.001F;

class Learned final : public Policy {
 public:
  struct List {
    Ref hand;
    std::uint32_t length;
  };

  struct State {
    std::array<List, kLists> lists;
    std::array<Ref, kNewest> newest;  // each is kNone or listed
    std::uint32_t clock;              // counts hits and inserts; it wraps, so compare ages
    std::uint32_t inserts;
    std::uint32_t updated_at;  // by the clock
    std::uint32_t period;      // until the next update
    std::uint32_t inserts_at_update;
    float censuses;    // how many the tables' samples add up to
    float first_uses;  // this and the next fade quickly
    float second_uses;
    float new_key_factor;  // see update_new_key_factor()
    std::array<float, kClasses> reuse_chances;
    CostEstimates::State costs;
  };

  // Where the parts of the table lie, in bytes. A small cache has fewer classes.
  struct Layout {
    explicit Layout(std::size_t region_bytes)
        : classes(std::clamp<std::size_t>(region_bytes >> 15U, 2, kClasses)),
          models(ModelStatsTable::slots_for(region_bytes)),
          ghost_buckets(region_bytes / kBytesPerGhostByte / sizeof(Ghosts::Bucket)),
          typical_costs(sizeof(State) + (classes * sizeof(LifeTable))),
          ghosts(align_up(typical_costs + (models * sizeof(CostEstimates::Typical)))),
          end(ghosts + (ghost_buckets * sizeof(Ghosts::Bucket))) {}

    std::size_t classes, models, ghost_buckets;
    std::size_t typical_costs, ghosts, end;
  };

  Learned(const StoreState& store, const Layout& layout, std::byte* table)
      : store_(&store),
        base_(store.base()),
        state_(reinterpret_cast<State*>(table)),
        tables_(reinterpret_cast<LifeTable*>(state_ + 1), layout.classes),
        costs_(state_->costs,
               {reinterpret_cast<CostEstimates::Typical*>(table + layout.typical_costs),
                layout.models}),
        ghosts_({reinterpret_cast<Ghosts::Bucket*>(table + layout.ghosts), layout.ghost_buckets}) {}

  void prefetch(const Digest& digest) const override {
    __builtin_prefetch(&ghosts_.bucket_of(digest), 1);
  }

  void add(Ref ref, bool cost_is_stated) override {
    Entry& added = entry(ref);
    take_census(added.digest);
    const Ghost ghost = ghosts_.take(added.digest);
    added.uses = ghost.uses;
    added.used_at = ghost.used_at;
    added.cost_code = costs_.add(added.model_slot, added.cost_ns, cost_is_stated, ghost.cost);
    count_use(added);
    link(ref);
    base_.set(state_->newest[++state_->inserts % kNewest], ref);
    if (state_->clock - state_->updated_at >= state_->period) update();
  }

  void remove(Ref ref, bool /*evicted*/) override {
    unlink(ref);
    for (Ref& newest : state_->newest) {
      if (newest == ref) base_.set(newest, kNone);
    }
    const Entry& removed = entry(ref);
    const Ghost forgotten =
        ghosts_.add(removed.digest, {.used_at = removed.used_at,
                                     .fingerprint = Ghosts::fingerprint_of(removed.digest),
                                     .uses = removed.uses,
                                     .cost = removed.cost_code});
    if (forgotten.uses > 0) table_of(forgotten).count_forgotten(age_of(forgotten));
  }

  void use(std::span<const Ref> refs) override {
    for (const Ref ref : refs) __builtin_prefetch(&entry(ref), 1);
    for (const Ref ref : refs) {
      if (ref != kNone && entry(ref).is_listed()) count_use(entry(ref));
    }
  }

  Ref victim(bool unpinned) override {
    Sample least{.worth = std::numeric_limits<float>::infinity(), .ref = kNone};
    sample([&](Sample next) {
      if (next.worth < least.worth && (!unpinned || entry(next.ref).pins == 0)) least = next;
    });
    return least.ref;
  }

  std::size_t candidates(std::span<Ref> refs) override {
    std::array<Sample, kLists + kNewest> samples{};
    std::size_t count = 0;
    sample([&](Sample next) { samples[count++] = next; });
    std::ranges::sort(std::span(samples).first(count), {}, &Sample::worth);
    count = std::min(count, refs.size());
    std::ranges::transform(std::span(samples).first(count), refs.begin(), &Sample::ref);
    return count;
  }

  [[nodiscard]] double worth(Ref ref) const override { return worth_of(ref); }
  [[nodiscard]] bool worth_adds_up() const override { return true; }

 private:
  struct Sample {
    float worth;
    Ref ref;
  };

  [[nodiscard]] Entry& entry(Ref ref) const { return base_.at<Entry>(ref); }
  [[nodiscard]] Links& links(Ref ref) const { return entry(ref).by_policy; }

  // `key` is an Entry or a Ghost.
  [[nodiscard]] std::uint32_t age_of(const auto& key) const { return state_->clock - key.used_at; }
  [[nodiscard]] LifeTable& table_of(const auto& key) const {
    return tables_[std::min<std::size_t>(kClassOfUses[key.uses], tables_.size() - 1)];
  }

  [[nodiscard]] float worth_of(Ref ref) const {
    const Entry& listed = entry(ref);
    const float density =
        table_of(listed).density(age_of(listed)) * (listed.uses == 1 ? state_->new_key_factor : 1);
    const float size = static_cast<float>(std::max<std::int64_t>(store_->bytes_of(ref), kGranule));
    return density * costs_.estimate(listed.model_slot, listed.cost_code) / size;
  }

  void count_use(Entry& used) {
    ++state_->clock;
    if (used.uses > 0) table_of(used).count_reuse(age_of(used));
    if (used.uses == 0) state_->first_uses += 1;
    if (used.uses == 1) state_->second_uses += 1;
    used.uses = std::min<int>(used.uses + 1, kMaxUses);
    used.used_at = state_->clock;
  }

  template <class Visit>
  void sample(Visit visit) {
    for (List& list : state_->lists) {
      if (list.hand == kNone) continue;
      visit({.worth = worth_of(list.hand), .ref = list.hand});
      advance(list);
    }
    for (const Ref ref : state_->newest) {
      if (ref != kNone) visit({.worth = worth_of(ref), .ref = ref});
    }
  }

  // A hand may rest on any entry of its list, so moving it needs no journal.
  void advance(List& list) {
    list.hand = links(list.hand).newer;
    __builtin_prefetch(&entry(list.hand));
  }

  // The lists' shares of the entries differ by up to three times. So their hands go round at
  // different speeds, and do not stay on entries of the same age.
  [[nodiscard]] List& list_of(Ref ref) const {
    const std::uint64_t uniform = (entry(ref).digest.high >> 16U) % (1U << 16U);
    const std::uint64_t skewed = (uniform + (uniform * uniform >> 16U)) / 2;
    return state_->lists[skewed * kLists >> 16U];
  }

  // Puts the entry just behind its list's hand.
  void link(Ref ref) {
    List& list = list_of(ref);
    if (list.hand == kNone) {
      links(ref) = {.newer = ref, .older = ref};
      base_.set(list.hand, ref);
    } else {
      const Ref behind = links(list.hand).older;
      links(ref) = {.newer = list.hand, .older = behind};
      base_.set(links(behind).newer, ref);
      base_.set(links(list.hand).older, ref);
    }
    base_.add(list.length, 1);
  }

  void unlink(Ref ref) {
    List& list = list_of(ref);
    const auto [newer, older] = links(ref);
    base_.set(links(newer).older, older);
    base_.set(links(older).newer, newer);
    if (list.hand == ref) base_.set(list.hand, newer == ref ? kNone : newer);
    base_.add(list.length, -1);
  }

  // Estimates how many keys are waiting at each age, from one entry and one bucket of ghosts.
  void take_census(const Digest& digest) {
    state_->censuses += 1;
    if (List& list = state_->lists[state_->inserts % kLists]; list.hand != kNone) {
      const Entry& listed = entry(list.hand);
      table_of(listed).count_waiting(age_of(listed), static_cast<float>(list.length * kLists));
      advance(list);
    }
    for (const Ghost& ghost : ghosts_.bucket_of(digest)) {
      if (ghost.uses == 0) continue;
      table_of(ghost).count_waiting(age_of(ghost), static_cast<float>(ghosts_.bucket_count()));
    }
  }

  [[gnu::noinline]] void update() {
    State& state = *state_;
    float entries = 0;
    for (const List& list : state.lists) entries += static_cast<float>(list.length);
    const auto requests =
        static_cast<float>(state.clock - std::exchange(state.updated_at, state.clock));
    const auto inserts =
        static_cast<float>(state.inserts - std::exchange(state.inserts_at_update, state.inserts));
    state.period = std::clamp(static_cast<std::uint32_t>(entries / 8),
                              std::min(state.inserts, kMinPeriod), kMaxPeriod);

    const float decay = std::exp(-requests / (kMemory * std::max(entries, 1024.F)));
    const float census_decay = std::exp(-inserts / std::max(entries / 8, 256.F));
    for (std::size_t index = 0; index < tables_.size(); ++index) {
      float& chance = state.reuse_chances[index];
      chance = tables_[index].update(state.censuses, kPriorHazard * chance * chance);
      tables_[index].decay(decay, census_decay);
    }
    state.censuses *= census_decay;
    costs_.update(decay);
    update_new_key_factor(std::exp(-requests / std::max(entries / 16, 32.F)));
  }

  // A life table needs several times the cache's size in requests to notice a scan. But a scan
  // shows at once as first uses that no second uses follow. So while fewer than half of the
  // expected second uses come, keys that were used once are worth steeply less.
  void update_new_key_factor(float decay) {
    State& state = *state_;
    const float expected = state.first_uses * state.reuse_chances.front();
    const float share = std::min(((2 * state.second_uses) + 1) / (expected + 1), 1.F);
    state.new_key_factor = share * share * share;
    state.first_uses = LifeTable::decayed(state.first_uses, decay);
    state.second_uses = LifeTable::decayed(state.second_uses, decay);
  }

  const StoreState* store_;
  Base base_;
  State* state_;
  std::span<LifeTable> tables_;
  CostEstimates costs_;
  Ghosts ghosts_;
};

}  // namespace

constexpr PolicyType kLearned{
    .table_bytes = [](std::size_t region_bytes) { return Learned::Layout(region_bytes).end; },
    .attach = [](const StoreState& store, std::size_t region_bytes,
                 std::byte* table) -> std::unique_ptr<Policy> {
      return std::make_unique<Learned>(store, Learned::Layout(region_bytes), table);
    }};

}  // namespace servecore
