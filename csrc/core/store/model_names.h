// The name of each slot of the ModelStatsTable, so that another process can show it. A private
// store has none. Nothing here takes a lock: threads that name one slot all write the same bytes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/base/atomic.h"
#include "core/store/model_stats_table.h"

namespace servecore {

class ModelNames {
 public:
  struct Name {
    std::array<char, kGranule - 1> text;
    std::uint8_t size_plus_one;  // written last
  };

  explicit ModelNames(std::span<Name> names) : names_(names) {}

  // A long name loses its middle, which may split a character.
  void set(std::uint16_t slot, std::string_view name) const {
    if (names_.empty() || slot == ModelStatsTable::kOverflowSlot) return;
    Name& kept = names_[slot];
    if (load(kept.size_plus_one) != 0) return;
    constexpr std::size_t kHalf = (sizeof kept.text - 3) / 2;
    std::string text(name);
    if (text.size() > kept.text.size()) text.replace(kHalf, text.size() - (2 * kHalf), "...");
    for (std::size_t i = 0; i < text.size(); ++i) store(kept.text[i], text[i]);
    store(kept.size_plus_one, text.size() + 1);
  }

  [[nodiscard]] std::optional<std::string> get(std::uint16_t slot) const {
    const std::size_t size_plus_one = names_.empty() ? 0 : load(names_[slot].size_plus_one);
    if (size_plus_one == 0) return std::nullopt;
    std::string text(size_plus_one - 1, ' ');
    for (std::size_t i = 0; i < text.size(); ++i) text[i] = load(names_[slot].text[i]);
    return text;
  }

 private:
  std::span<Name> names_;
};

}  // namespace servecore
