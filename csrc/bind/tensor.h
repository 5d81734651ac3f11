// One description of a dense host tensor, whichever library it belongs to.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "bind/format.h"
#include "bind/python.h"
#include "core/source.h"

namespace servecore::bind {

inline constexpr std::size_t kMaxRank = 64;

using Extents = std::span<const std::int64_t>;

struct ElementType {
  Kind kind = Kind::kArray;  // or kScalar or kTorch
  std::uint8_t code = 0;     // the library's own numbering, or kNamedDtype
  std::size_t size = 0;
  py::object named;  // with kNamedDtype: the name when encoding, and the dtype when decoding
};

struct Tensor {
  py::object owner;  // keeps `data` alive
  ElementType type;
  const std::byte* data = nullptr;
  std::size_t rank = 0;
  std::array<std::int64_t, kMaxRank> extents;
  std::array<std::int64_t, kMaxRank> strides;  // in bytes

  [[nodiscard]] Extents shape() const { return {extents.data(), rank}; }
  [[nodiscard]] Source source() const { return {data, type.size, shape(), {strides.data(), rank}}; }

  // One index of the first axis. Requires: rank > 0.
  [[nodiscard]] Source row(std::size_t index) const {
    return {data + (static_cast<std::int64_t>(index) * strides[0]),
            type.size,
            shape().subspan(1),
            {strides.data() + 1, rank - 1}};
  }
};

struct NewTensor {
  py::object object;
  std::byte* data;
};

// Returns false if the object is not a tensor that C++ reads. Throws Refusal if it is one that
// could not come back as it is.
bool view_tensor(PyObject* object, Tensor& out);

// Uninitialised and row-major. Requires: a shape that passed read_tensor_head.
NewTensor new_tensor(const ElementType& type, Extents shape);

// A read-only NumPy array over memory that `owner` keeps alive.
py::object borrow_array(const ElementType& type, Extents shape, const std::byte* data,
                        py::handle owner);

void write_tensor_head(Writer& out, const ElementType& type, Extents shape);

// Reads what follows the kind into `out.type`, `out.rank` and `out.extents`. Returns the size of
// the data in bytes.
std::size_t read_tensor_head(Reader& in, Kind kind, Tensor& out);

}  // namespace servecore::bind
