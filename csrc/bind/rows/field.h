// A view of one column of a table, in one of Arrow's memory layouts. NumPy arrays and the rows of a
// CSR matrix fit those layouts too.
//
// A value is written as a byte that says whether it is null, and then, unless it is, its contents.
// Contents of varying length start with their length. So among fields of one type, two values give
// the same bytes exactly if they are equal, whatever their chunks, offsets or what lies under a
// null.
#pragma once

#include <cstdint>
#include <vector>

#include "bind/codec/cursor.h"
#include "bind/rows/arrow_abi.h"

namespace servecore::bind {

struct Field {
  enum class Layout : std::uint8_t {
    kNull,
    kBits,
    kFixed,       // `width` bytes, every `stride` bytes
    kRagged,      // elements of `width` bytes, between two offsets
    kView,        // 16 bytes that hold a short string, or point into `buffers`
    kList,        // values of the child, between two offsets
    kListView,    // values of the child, from an offset; `values` holds their counts
    kFixedList,   // `width` values of the child
    kStruct,      // one value of each child
    kDictionary,  // an index of `width` bytes into the child
  };

  // Throws TypeError for a type that has none of these layouts.
  static Field from_arrow(const arrow::Schema& schema, const arrow::Array& array);

  // Requires: 0 <= index < length.
  void write(Writer& out, std::int64_t index) const;

  // Writes every dictionary in this field and its children, whole.
  void write_dictionaries(Writer& out) const;

  // The offset at `position`, counted from the start of the buffer.
  [[nodiscard]] std::int64_t offset_at(std::int64_t position) const;

  Layout layout = Layout::kFixed;
  std::int64_t length = 0;
  std::int64_t first = 0;  // the position of index 0 in the buffers
  std::size_t width = 0;
  std::int64_t stride = 0;
  std::size_t offset_width = 0;
  const std::byte* validity = nullptr;  // a bit for each value, or null if none is null
  const std::byte* offsets = nullptr;
  const std::byte* values = nullptr;
  const void* const* buffers = nullptr;
  std::vector<Field> children;

 private:
  [[nodiscard]] bool is_null(std::int64_t position) const;
  void write_range(Writer& out, std::int64_t begin, std::int64_t end) const;
};

// Writes a type with its names, flags and metadata.
void write_schema(Writer& out, const arrow::Schema& schema);

}  // namespace servecore::bind
