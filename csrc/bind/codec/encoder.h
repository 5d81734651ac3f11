// Turns trees into the encoding of format.h. Hooks and other threads may run during the walk, so
// it holds a reference to whatever it reads.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"
#include "bind/codec/hooks.h"
#include "bind/codec/tensor.h"
#include "bind/python/c_api.h"
#include "bind/python/gil.h"
#include "core/store.h"
#include "cuda/transfer.h"

namespace servecore::bind {

// Throws a Python error that names the path from `root` to the refused value.
[[noreturn]] void raise_refusal(const Refusal& refusal, std::string_view root);

Bytes utf8_beyond_ascii(PyObject* text, py::object& holder);

// A str's UTF-8, with lone surrogates passed through. `holder` may be given the bytes to keep.
[[gnu::always_inline]] inline Bytes utf8_of(PyObject* text, py::object& holder) {
  if (PyUnicode_IS_COMPACT_ASCII(text)) [[likely]]
    return ascii_of(text);
  return utf8_beyond_ascii(text, holder);
}

// The walk, which is the same for requests and responses. They differ in where data goes.
class Encoder {
 public:
  Encoder() = default;
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;

  Writer& head() { return head_; }

  // Appends one tree. `root()` names it, and is called only for an error.
  template <class Root>
  void tree(PyObject* object, Root root) {
    try {
      value(object, 0);
    } catch (const Refusal& refusal) {
      raise_refusal(refusal, root());
    }
  }

  // Appends a dict in the order of its names, if they are all strings; otherwise as tree() does.
  void sorted_tree(PyObject* object, std::string_view root);

  [[gnu::always_inline]] void tensor(const ElementType& type, Extents shape, const Source& source,
                                     py::handle owner) {
    write_tensor_head(head_, type, shape);
    buffer(source, owner);
  }

  // Data that stays out of the head where it can. `owner` keeps it alive.
  virtual void buffer(const Source& source, py::handle owner) = 0;
  virtual void device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) = 0;

 protected:
  ~Encoder() = default;

  Writer head_;
  std::size_t values_ = 0;
  std::size_t data_bytes_ = 0;  // what the leaves have put in the head, leaving out names

 private:
  void value(PyObject* object, std::size_t depth);
  void integer(PyObject* object);
  void text(Kind kind, PyObject* object);
  void data(Kind kind, Bytes bytes, py::handle owner);
  bool try_plain_array(PyObject* object);
  bool try_tensor(PyObject* object);
  void sequence(Kind kind, PyObject* items, std::size_t depth);
  void mapping(PyObject* dict, std::size_t depth);
  void sorted_mapping(PyObject* dict);
  void item(PyObject* dict, PyObject* name, PyObject* child, std::size_t depth);
  void node(PyObject* object, std::size_t depth);
};

class RequestEncoder final : public Encoder {
 public:
  RequestEncoder(const Store& store, bool exact) : store_(&store), exact_(exact) {}

  void buffer(const Source& source, py::handle owner) override;
  void device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) override;

  // Whether data of this size is put in the key itself, and not as its digest.
  [[nodiscard]] bool keeps(std::size_t size) const { return exact_ || size <= kInlineBytes; }
  [[nodiscard]] const Secret& secret() const { return store_->secret(); }

  void digest(const Digest& digest) {
    head_.put_plain(digest);
    data_bytes_ += sizeof digest;
  }

  // The key for what is in the head from `start` on. It points into the head.
  [[nodiscard, gnu::always_inline]] Key key(const Stamp& stamp, std::size_t start = 0) const {
    const Bytes frame = head_.bytes().subspan(start);
    const Digest digest = work_on(frame.size(), [this, frame] { return store_->digest(frame); });
    return {.digest = with_epoch(digest, stamp.epoch),
            .request = exact_ || data_bytes_ <= kInlineBytes ? frame : Bytes(),
            .stamp = stamp};
  }

  // Replaces a long head with its digest, so that it is cheap to repeat. Not if exact.
  void condense();

  // Begins a further request with a copy of what `shared` holds, and returns its start.
  std::size_t begin(const RequestEncoder& shared) {
    const std::size_t start = head_.size();
    head_.put(shared.head_.bytes());
    values_ = shared.values_;
    data_bytes_ = shared.data_bytes_;
    return start;
  }

 private:
  const Store* store_;
  bool exact_;
};

struct DeviceBuffer {
  cuda::Stream stream;
  Bytes bytes;
  py::object owner;
};

class ResponseEncoder final : public Encoder {
 public:
  ResponseEncoder() { head_.put_plain(kFormatVersion); }

  void buffer(const Source& source, py::handle owner) override;
  void device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) override;

  [[nodiscard]] std::span<const DeviceBuffer> device_buffers() const { return device_buffers_; }
  [[nodiscard]] std::size_t device_size() const { return device_size_; }

  [[nodiscard]] std::size_t head_size() const {
    return head_.size() + (device_buffers_.empty() ? 0 : sizeof device_size_);
  }

  [[nodiscard]] std::size_t body_size(bool with_device_part) const {
    if (device_buffers_.empty()) return body_size_;
    return align_up(body_size_) + (with_device_part ? device_size_ : 0);
  }

  // These need no GIL. Requires: room for head_size(), body_size(false) and device_size() bytes.
  void write(std::byte* head, std::byte* body) const;
  void add_device_copies(cuda::Transfer& transfer, std::byte* device_part, cuda::Place place) const;

  // The whole encoding as one bytes object: the head's size, the head, padding and the body.
  [[nodiscard]] py::bytes flat(bool with_device_part = true) const;

  // The same bytes as a list of buffers. Contiguous data of kSharedBytes or more is not copied: its
  // piece is a view that keeps it alive. Requires: no device buffers.
  [[nodiscard]] py::list pieces() const;

 private:
  struct Buffer {
    Source source;
    py::object owner;
  };

  std::vector<Buffer> buffers_;
  std::size_t body_size_ = 0;
  std::vector<DeviceBuffer> device_buffers_;
  std::uint64_t device_size_ = 0;
};

}  // namespace servecore::bind
