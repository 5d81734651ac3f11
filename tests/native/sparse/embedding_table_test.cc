#include "sparse/embedding_table.h"

#include <map>
#include <random>
#include <set>

#include "check.h"

namespace sparse = servecore::sparse;

namespace {

std::vector<sparse::Id> random_ids(std::mt19937_64& random, std::size_t max_count) {
  std::vector<sparse::Id> ids(random() % max_count);
  for (sparse::Id& id : ids)
    id = static_cast<sparse::Id>((random() % 20000) << (random() % 2 * 50));
  return ids;
}

}  // namespace

TEST(routing_drops_repeats_and_gives_each_id_one_shard) {
  std::mt19937_64 random(1);
  for (const std::size_t shards : {1, 2, 7}) {
    std::map<sparse::Id, std::size_t> shard_by_id;
    for (int round = 0; round < 30; ++round) {
      const auto ids = random_ids(random, round == 0 ? 1 : 3000);
      std::vector<std::int64_t> inverse(ids.size());
      const sparse::Routing routing = sparse::route(ids, shards, inverse.data());
      CHECK(routing.distinct.size() == std::set(ids.begin(), ids.end()).size());
      CHECK(routing.bounds.front() == 0 && routing.bounds.at(shards) == routing.distinct.size());
      for (std::size_t i = 0; i < ids.size(); ++i) CHECK(routing.distinct.at(inverse[i]) == ids[i]);
      for (std::size_t shard = 0; shard < shards; ++shard) {
        for (std::size_t i = routing.bounds[shard]; i < routing.bounds[shard + 1]; ++i) {
          CHECK(shard_by_id.try_emplace(routing.distinct[i], shard).first->second == shard);
        }
      }
    }
  }
}

// Integer gradients and a learning rate of one keep the reference map's sums exact.
TEST(a_table_agrees_with_a_map_as_it_grows) {
  constexpr std::size_t kDim = 5;
  const sparse::UpdateRule rule{sparse::OptimizerKind::kSgd, 1, 0, 0, 0, 0};
  std::mt19937_64 random(2);
  sparse::EmbeddingTable table(kDim, 0, 0, 0);
  std::map<sparse::Id, float> model;
  for (int round = 0; round < 60; ++round) {
    const std::uint64_t before = table.clock();
    const auto updated = random_ids(random, 1500);
    std::vector<float> gradients;
    for (const sparse::Id id : updated) {
      gradients.resize(gradients.size() + kDim, static_cast<float>(random() % 9));
      model[id] -= gradients.back();
    }
    table.update(updated, rule, gradients.data());

    const auto read = random_ids(random, 1500);
    const bool create = round % 2 == 0;
    std::vector<float> rows(read.size() * kDim);
    table.gather(read, 0, create, rows.data());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const sparse::Id id = read[i / kDim];
      CHECK(rows[i] == (create || model.contains(id) ? model[id] : 0));
    }
    const auto changed = table.changed_since(before);
    CHECK(std::set(changed.begin(), changed.end()) == std::set(updated.begin(), updated.end()));
    CHECK(table.ids().size() == model.size());
  }
}
