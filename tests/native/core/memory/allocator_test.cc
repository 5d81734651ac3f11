#include <random>

#include "fixtures.h"

namespace {

// Tags in a table of their own. There is no heap memory at all, as for a device's arena.
class DetachedTags {
 public:
  struct Record {
    Tag tag;
    Ref after;
  };
  struct Table {
    std::map<Ref, Record> records{{1, {}}};
    Ref last_name = 1;
  };

  explicit DetachedTags(Table& table) : table_(&table) {}

  Tag& operator[](Ref block) const { return table_->records.at(block).tag; }
  [[nodiscard]] Ref after(Ref block) const { return table_->records.at(block).after; }

  Ref split(Ref block, std::uint32_t /*offset*/) {
    const Ref rest = ++table_->last_name;
    table_->records[rest].after = std::exchange(table_->records.at(block).after, rest);
    return rest;
  }

  void merge(Ref absorbed) {
    table_->records.at((*this)[absorbed].before).after = after(absorbed);
    table_->records.erase(absorbed);
  }

 private:
  Table* table_;
};

template <class Tags>
void churn(Tags tags, std::uint32_t total) {
  FreeLists lists{};
  Allocator heap(lists, tags);
  heap.format(1, total);
  std::mt19937 random(1);
  std::map<Ref, std::uint32_t> live;
  int refusals = 0;
  for (int step = 0; step < 6000; ++step) {
    if (live.empty() || random() % 5 < 3) {
      const std::uint32_t size = 1 + (random() % (1 + (total >> (3 + (random() % 12)))));
      if (const Ref block = heap.allocate(size); block != kNone) {
        CHECK(live.emplace(block, size).second);
      } else {
        const Ref hole = heap.largest_hole();
        CHECK(hole == kNone || heap.size_of(hole) <= size + (size / 32));
        ++refusals;
      }
    } else {
      const auto victim = std::next(live.begin(), random() % live.size());
      CHECK(heap.size_of(heap.release(victim->first)) >= victim->second);
      live.erase(victim);
    }
    if (step % 50 != 0) continue;
    CHECK(check_heap(heap, lists, tags, 1, total).size() == live.size());
    for (const auto& [block, size] : live) CHECK(heap.size_of(block) == size);
  }
  CHECK(refusals > 0);
  for (const auto& [block, size] : live) heap.release(block);
  CHECK(heap.allocate(total) == 1);
}

}  // namespace

TEST(allocator_keeps_its_invariants_under_random_use) {
  constexpr std::uint32_t kTotal = 50'000;
  const Region region((kTotal + 1) * kGranule);
  churn(InlineTags(region.base(), kTotal + 1), kTotal);
}

TEST(allocator_manages_the_largest_heap_without_touching_it) {
  DetachedTags::Table table;
  churn(DetachedTags(table), UINT32_MAX - 1);
  CHECK(table.records.size() == 1);
}
