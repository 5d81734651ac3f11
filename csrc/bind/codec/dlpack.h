// The parts of the DLPack ABI (major version 1) that we use.
#pragma once

#include <cstdint>

namespace servecore::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kPinnedHost = 3;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct DataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  DataType type;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements; null means row-major
  std::uint64_t byte_offset;
};

// What a "dltensor" capsule holds.
struct LegacyTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(LegacyTensor*);
};

struct VersionedTensor {
  Version version;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ capsule holds. Each function returns zero on success.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  int (*export_owned)(void* object, VersionedTensor** out);
  int (*import_owned)(VersionedTensor* tensor, void** object);
  int (*view)(void* object, Tensor* out);  // may be null
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
};

}  // namespace servecore::dlpack
