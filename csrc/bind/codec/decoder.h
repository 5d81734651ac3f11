// Decodes the format of format.h into Python objects. The input is untrusted: every length is
// checked against the bytes that remain, and no module is imported because the input names it.
#pragma once

#include "bind/codec/cursor.h"
#include "bind/codec/device_tensor.h"
#include "bind/codec/encoder.h"
#include "bind/codec/format.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

// Says where an encoding's device part is, and collects the copies that read it. The part is in
// `in_place` if that is not empty, otherwise in `arena`, and otherwise at the end of the body.
struct DeviceSource {
  Bytes arena;                             // the entry's block of the arena
  std::span<const DeviceBuffer> in_place;  // the original tensors of a response not yet stored
  cuda::Location location = cuda::kPageableHost;
  std::vector<NewDeviceTensor> made;  // outlives the copies, even if decoding fails
  cuda::Transfer transfer;
};

struct Encoded {
  Bytes head;
  Bytes body;
  DeviceSource* device = nullptr;  // required if there is a device part

  [[nodiscard]] bool has_device_part() const {
    return !head.empty() && (head[0] & std::byte{kHasDevicePart}) != std::byte{};
  }

  // Splits what ResponseEncoder::flat() made.
  static Encoded from_flat(Bytes flat);
};

class Decoder {
 public:
  // With a `lender`, NumPy arrays are read-only views of the body, and hold a reference to the
  // lender. Without one, they are copies.
  explicit Decoder(const Encoded& encoded, py::handle lender = {});

  // Makes tensors of kZeroCopyBytes or more writable views of the body, which `owner` keeps alive.
  // Requires: the body is writable and aligned, and nothing else will use it.
  void adopt(py::handle owner) { body_owner_ = owner; }

  // Decodes the encoding's single value, and checks that no input is left.
  py::object whole();

  // For callers that read an encoding piece by piece, as RowOutput does.
  Reader& head() { return head_; }
  py::object value(std::size_t depth = 0);
  [[gnu::always_inline]] Bytes buffer(std::size_t size) {
    const std::size_t end = body_size_ - body_.rest().size();
    body_.take(align_up(end) - end);
    return body_.take(size);
  }
  void expect_end() const;

  // Adds the copy of the next device buffer to the transfer.
  void copy_device_buffer(std::size_t size, const cuda::Stream& stream, std::byte* to);
  [[nodiscard]] std::size_t device_size() const { return device_size_; }

 private:
  Py_ssize_t count();
  Bytes data();
  py::object name(std::size_t depth);
  py::object sequence(PyObject* (*make)(Py_ssize_t), std::size_t depth);
  py::object mapping(std::size_t depth);
  py::object try_plain_array();
  py::object node(std::size_t depth);
  py::object tensor(Kind kind);
  py::object adopted(PyArray_Descr* dtype, Extents shape, Bytes bytes) const;
  py::object device_tensor();
  void find_device_part(const Encoded& encoded);

  Reader head_;
  Reader body_;
  std::size_t body_size_;
  std::size_t values_ = 0;
  py::handle lender_;
  py::handle body_owner_;
  DeviceSource* device_ = nullptr;
  const std::byte* device_part_ = nullptr;
  std::size_t device_size_ = 0;
  std::size_t device_end_ = 0;  // where the last device buffer that was read ends
};

// Decodes what ResponseEncoder::flat() made. `body_owner` is for Decoder::adopt().
py::object decode_flat(Bytes flat, py::handle body_owner = {});

// Copies a value that has device tensors, so that they belong to the current streams. Waits for the
// copies. Returns the value itself if it has none.
py::object copy_to_current_streams(py::object value);

// As in "LookupError: the message".
[[gnu::cold, gnu::noinline]] inline std::string cause_of(const py::error_already_set& error) {
  return printable(py::str("{}: {}").format(error.type().attr("__name__"), error.value()));
}

// Runs `read`. If that fails because its input cannot be decoded, calls `failed(cause)` and returns
// false. Errors that are not about the input, such as KeyboardInterrupt and MemoryError, propagate.
template <class Read, class Failed>
[[gnu::always_inline]] inline bool try_decode(Read&& read, Failed&& failed) {
  try {
    read();
    return true;
  } catch (const Malformed& error) {
    failed(error.what());
    return false;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    failed(cause_of(error));
    return false;
  }
}

}  // namespace servecore::bind
