#include "bind/rows/field.h"

#include <span>
#include <string>
#include <string_view>

#include "bind/python/c_api.h"

namespace servecore::bind {
namespace {

using Layout = Field::Layout;

constexpr std::int64_t kViewBytes = 16;
constexpr std::size_t kLongestInlineView = 12;

// Reads a little-endian integer that is not negative, and may be unaligned.
[[gnu::always_inline]] inline std::int64_t read_index(const std::byte* at, std::size_t width) {
  std::int64_t index = 0;
  if (width == 4) {
    std::memcpy(&index, at, 4);
  } else if (width == 8) {
    std::memcpy(&index, at, 8);
  } else {
    std::memcpy(&index, at, width);
  }
  return index;
}

std::size_t read_size(const void* at) {
  return static_cast<std::size_t>(read_index(static_cast<const std::byte*>(at), 4));
}

bool bit_at(const std::byte* bits, std::int64_t position) {
  const auto at = static_cast<std::size_t>(position);
  return (bits[at / 8] >> (at % 8) & std::byte{1}) != std::byte{};
}

std::size_t number_after(std::string_view format, char separator) {
  return std::stoul(std::string(format.substr(format.rfind(separator) + 1)));
}

// The size of each value of an Arrow format. Throws TypeError if it has no fixed size.
std::size_t fixed_width(std::string_view format) {
  if (format == "c" || format == "C") return 1;
  if (format == "s" || format == "S" || format == "e") return 2;
  if (format == "i" || format == "I" || format == "f") return 4;
  if (format == "l" || format == "L" || format == "g") return 8;
  if (format == "tdD" || format == "tts" || format == "ttm" || format == "tiM") return 4;
  if (format == "tdm" || format == "ttu" || format == "ttn" || format == "tiD") return 8;
  if (format.starts_with("ts") || format.starts_with("tD")) return 8;
  if (format == "tin" || format == "_pli128" || format == "_plu128") return 16;  // _pl is polars
  if (format.starts_with("w:")) return number_after(format, ':');
  if (format.starts_with("d:")) {  // precision, scale, and the bits unless they are 128
    return std::ranges::count(format, ',') == 2 ? number_after(format, ',') / 8 : 16;
  }
  std::string name = "the Arrow format '" + std::string(format) + "'";
  if (format.starts_with("+u")) name = "a union";
  if (format == "+r") name = "a run-end encoded array";
  throw py::type_error(name + " cannot be split into rows");
}

Layout layout_of(std::string_view format) {
  if (format == "n") return Layout::kNull;
  if (format == "b") return Layout::kBits;
  if (format == "u" || format == "U" || format == "z" || format == "Z") return Layout::kRagged;
  if (format == "vu" || format == "vz") return Layout::kView;
  if (format == "+l" || format == "+L" || format == "+m") return Layout::kList;
  if (format == "+vl" || format == "+vL") return Layout::kListView;
  if (format.starts_with("+w:")) return Layout::kFixedList;
  return format == "+s" ? Layout::kStruct : Layout::kFixed;
}

// Metadata is a count of pairs, and then each key and value after its length.
Bytes metadata_of(const arrow::Schema& schema) {
  if (schema.metadata == nullptr) return {};
  std::size_t size = 4;
  for (std::size_t left = 2 * read_size(schema.metadata); left > 0; --left) {
    size += 4 + read_size(schema.metadata + size);
  }
  return as_bytes({schema.metadata, size});
}

}  // namespace

Field Field::from_arrow(const arrow::Schema& schema, const arrow::Array& array) {
  const std::string_view format = schema.format;
  const auto buffer = [&](std::int64_t index) {
    return index < array.buffer_count ? static_cast<const std::byte*>(array.buffers[index])
                                      : nullptr;
  };
  Field field;
  field.layout = layout_of(format);
  field.length = array.length;
  field.first = array.offset;
  field.offset_width =
      format.ends_with('U') || format.ends_with('Z') || format.ends_with('L') ? 8 : 4;
  field.validity = array.null_count == 0 ? nullptr : buffer(0);
  field.offsets = field.values = buffer(1);
  if (field.layout == Layout::kFixed) {
    field.width = fixed_width(format);
    field.stride = static_cast<std::int64_t>(field.width);
  } else if (field.layout == Layout::kRagged || field.layout == Layout::kListView) {
    field.width = 1;
    field.values = buffer(2);
  } else if (field.layout == Layout::kView) {
    field.buffers = array.buffers + 2;
  } else if (field.layout == Layout::kFixedList) {
    field.width = number_after(format, ':');
  }
  for (std::int64_t i = 0; i < schema.child_count; ++i) {
    field.children.push_back(from_arrow(*schema.children[i], *array.children[i]));
  }
  if (schema.dictionary != nullptr) {
    field.layout = Layout::kDictionary;
    field.children.push_back(from_arrow(*schema.dictionary, *array.dictionary));
  }
  return field;
}

std::int64_t Field::offset_at(std::int64_t position) const {
  return read_index(offsets + (static_cast<std::size_t>(position) * offset_width), offset_width);
}

bool Field::is_null(std::int64_t position) const {
  return layout == Layout::kNull || (validity != nullptr && !bit_at(validity, position));
}

void Field::write(Writer& out, std::int64_t index) const {
  const std::int64_t at = first + index;
  const bool null = is_null(at);
  out.put_plain(null);
  if (null) return;
  switch (layout) {
    case Layout::kNull: return;
    case Layout::kBits: return out.put_plain(bit_at(values, at));
    case Layout::kFixed: return out.put({values + (at * stride), width});
    case Layout::kRagged: {
      const auto begin = static_cast<std::size_t>(offset_at(at));
      const auto end = static_cast<std::size_t>(offset_at(at + 1));
      return out.put_framed({values + (begin * width), (end - begin) * width});
    }
    case Layout::kView: {
      // The size, and then the string itself, or else its prefix, its buffer and its offset.
      const std::byte* view = values + (at * kViewBytes);
      const std::size_t size = read_size(view);
      if (size <= kLongestInlineView) return out.put_framed({view + 4, size});
      const auto* buffer = static_cast<const std::byte*>(buffers[read_size(view + 8)]);
      return out.put_framed({buffer + read_size(view + 12), size});
    }
    case Layout::kList: return children[0].write_range(out, offset_at(at), offset_at(at + 1));
    case Layout::kListView: {
      const std::byte* count = values + (static_cast<std::size_t>(at) * offset_width);
      const std::int64_t begin = offset_at(at);
      return children[0].write_range(out, begin, begin + read_index(count, offset_width));
    }
    case Layout::kFixedList: {
      const auto count = static_cast<std::int64_t>(width);
      return children[0].write_range(out, at * count, (at + 1) * count);
    }
    case Layout::kStruct:
      for (const Field& child : children) child.write(out, at);
      return;
    case Layout::kDictionary:
      out.put({values + (at * stride), width});
      return children[0].write(out, read_index(values + (at * stride), width));
  }
}

// A run of fixed-width values with no null, such as an embedding, is written with one copy.
void Field::write_range(Writer& out, std::int64_t begin, std::int64_t end) const {
  const auto count = static_cast<std::size_t>(end - begin);
  bool dense = layout == Layout::kFixed;
  for (std::int64_t i = begin; dense && validity != nullptr && i < end; ++i) {
    dense = !is_null(first + i);
  }
  out.put_count(count);
  out.put_plain(dense);
  if (dense) return out.put({values + ((first + begin) * stride), count * width});
  for (std::int64_t i = begin; i < end; ++i) write(out, i);
}

void Field::write_dictionaries(Writer& out) const {
  if (layout == Layout::kDictionary) children[0].write_range(out, 0, children[0].length);
  for (const Field& child : children) child.write_dictionaries(out);
}

void write_schema(Writer& out, const arrow::Schema& schema) {
  out.put_framed(as_bytes(schema.format));
  out.put_framed(as_bytes(schema.name == nullptr ? "" : schema.name));
  out.put_framed(metadata_of(schema));
  out.put_count(static_cast<std::uint64_t>(schema.flags));
  out.put_count(static_cast<std::uint64_t>(schema.child_count));
  for (std::int64_t i = 0; i < schema.child_count; ++i) write_schema(out, *schema.children[i]);
  out.put_plain(schema.dictionary != nullptr);
  if (schema.dictionary != nullptr) write_schema(out, *schema.dictionary);
}

}  // namespace servecore::bind
