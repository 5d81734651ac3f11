#include <random>

#include "fixtures.h"

TEST(a_full_epoch_table_only_invalidates_too_much) {
  std::array<Epochs::Set, 2> sets{};
  Epochs epochs(sets);
  std::mt19937 random(2);
  std::vector<NameId> names(100);
  std::ranges::generate(names, std::ref(random));
  std::map<NameId, Epoch> at_least;
  for (Epoch epoch = 1; epoch < 1000; ++epoch) {
    const NameId invalidated = names[random() % names.size()];
    epochs.advance(invalidated, epoch);
    at_least[invalidated] = epoch;
    for (const NameId name : names) {
      const Epoch now = epochs.of({name, name, name});
      CHECK(now >= at_least[name]);
      CHECK((now == epoch) == (name == invalidated));
      CHECK(epoch > Epochs::Set::kWays || now == at_least[name]);
      at_least[name] = now;
    }
  }
}

TEST(ten_thousand_invalidated_names_cost_other_models_nothing) {
  Store store(std::size_t{1} << 30U, test_secret());
  std::mt19937 random(3);
  const auto name = [&] { return static_cast<NameId>(random()); };
  std::vector<Stamp> stamps;
  for (int model = 0; model < 4000; ++model) {  // so that most sets have one of their names
    stamps.push_back(store.stamp({.model = name(), .version = name(), .function = name()}));
  }
  for (int invalidated = 0; invalidated < 10'000; ++invalidated) store.invalidate(name());
  for (const Stamp& stamp : stamps) CHECK(!store.is_latest(stamp) && store.is_valid(stamp));
}
