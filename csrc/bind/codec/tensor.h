// Describes a dense tensor in the same way whichever library it belongs to.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "bind/codec/cursor.h"
#include "bind/codec/dlpack.h"
#include "bind/codec/format.h"
#include "bind/python/array.h"
#include "bind/python/c_api.h"
#include "core/memory/strided_view.h"
#include "cuda/device.h"

namespace servecore::bind {

inline constexpr std::size_t kMaxRank = 64;

struct ElementType {
  Kind kind = Kind::kArray;  // or kScalar, kTorch or kDevice
  std::uint8_t code = 0;     // the library's own numbering, or kNamedDtype
  std::size_t size = 0;
  py::object named;  // with kNamedDtype: the name when encoding, and the dtype when decoding
};

struct Tensor {
  py::object owner;  // keeps `data` alive
  ElementType type;
  const std::byte* data = nullptr;
  cuda::Stream stream;  // its `device` is null if `data` is in host memory
  std::size_t rank = 0;
  std::array<std::int64_t, kMaxRank> extents;
  std::array<std::int64_t, kMaxRank> strides;  // in bytes

  [[nodiscard]] Extents shape() const { return {extents.data(), rank}; }
  [[nodiscard]] StridedView data_view() const {
    return {data, type.size, shape(), {strides.data(), rank}};
  }

  // The data at one index of the first axis. Requires: rank > 0.
  [[nodiscard]] StridedView row(std::size_t index) const {
    return {data + (static_cast<std::int64_t>(index) * strides[0]),
            type.size,
            shape().subspan(1),
            {strides.data() + 1, rank - 1}};
  }
};

// Requires: `type` is a NumPy type that came from read_tensor_head.
inline PyArray_Descr* dtype_of(const ElementType& type) {
  if (type.code != kNamedDtype) return coded_dtype(type.code);
  return reinterpret_cast<PyArray_Descr*>(type.named.ptr());
}

struct NewTensor {
  py::object object;
  std::byte* data;
};

// The C exchange API of a tensor type, or null if it has none that we can use.
const dlpack::ExchangeApi* exchange_api_of(py::handle type);

// Describes `object` in `out`. Returns false if it is not a tensor that C++ handles. Throws
// EncodeError for a tensor that could not be decoded to an equal one.
bool view_tensor(PyObject* object, Tensor& out);

// Allocates an uninitialised, row-major tensor. Requires: `type` and `shape` came from
// read_tensor_head.
NewTensor new_tensor(const ElementType& type, Extents shape);

[[gnu::always_inline]] inline void write_tensor_head(Writer& writer, const ElementType& type,
                                                     Extents shape) {
  const Bytes name = type.code == kNamedDtype ? contents(type.named) : Bytes();
  std::byte* out = writer.reserve(((shape.size() + 3) * kMaxCountBytes) + name.size());
  *out++ = static_cast<std::byte>(type.kind);
  *out++ = static_cast<std::byte>(type.code);
  if (type.code == kNamedDtype) out = std::ranges::copy(name, write_count(out, name.size())).out;
  out = write_count(out, shape.size());
  for (const std::int64_t extent : shape)
    out = write_count(out, static_cast<std::uint64_t>(extent));
  writer.commit(out);
}

// Reads what follows the kind into `out.type`, `out.rank` and `out.extents`. Returns the size of
// the data in bytes.
std::size_t read_tensor_head(Reader& in, Kind kind, Tensor& out);

}  // namespace servecore::bind
