// Encodes a tree of Python values in the format of format.h. Hooks and other threads may run during
// the traversal, so the encoder holds a reference to every object that it is reading.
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
#include "cuda/device_store.h"

namespace servecore::bind {

// Raises the Python exception for an EncodeError. Its message gives the path from `root` to the
// value at fault, as in `cannot cache request["image"]: REASON`.
[[noreturn]] void raise_encode_error(const EncodeError& error, std::string_view root,
                                     std::string_view verb = "cache");

Bytes utf8_beyond_ascii(PyObject* text, py::object& holder);

// A str's UTF-8, with lone surrogates passed through. If that needs a new bytes object, `holder`
// receives it, and must outlive the result.
[[gnu::always_inline]] inline Bytes utf8_of(PyObject* text, py::object& holder) {
  if (PyUnicode_IS_COMPACT_ASCII(text)) [[likely]]
    return ascii_of(text);
  return utf8_beyond_ascii(text, holder);
}

// The traversal, which is the same for requests and responses. The subclasses decide where large
// data goes.
class Encoder {
 public:
  Encoder() = default;
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;

  Writer& head() { return head_; }

  // Appends one tree. `root()` returns its name for error messages, and is called only on an error.
  template <class Root>
  void tree(PyObject* object, Root root) {
    try {
      value(object, 0);
    } catch (const EncodeError& error) {
      raise(error, root());
    }
  }

  // Like tree(), but throws the EncodeError, for a caller that words the message itself.
  void tree(PyObject* object) { value(object, 0); }

  // Like tree(), but a top-level dict whose keys are all strings is written in sorted order.
  void sorted_tree(PyObject* object, std::string_view root);

  [[gnu::always_inline]] void tensor(const ElementType& type, Extents shape,
                                     const StridedView& source, py::handle owner) {
    write_tensor_head(head_, type, shape);
    buffer(source, owner);
  }

  // Appends a tensor's data, or a long string's. `owner` keeps the data alive.
  virtual void buffer(const StridedView& source, py::handle owner) = 0;
  virtual void device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) = 0;

 protected:
  ~Encoder() = default;

  Writer head_;
  std::size_t values_ = 0;
  std::size_t data_bytes_ = 0;  // bytes of values in the head, not counting dict keys
  bool is_first_item_uncounted_ = false;

 private:
  // A key is never decoded, so it can hold values that could not be restored.
  [[nodiscard]] virtual bool is_key() const { return false; }
  // Appended to the reason why a value's type is unsupported.
  [[nodiscard]] virtual std::string_view advice() const { return {}; }
  [[noreturn]] void raise(EncodeError error, std::string_view root) const;

  void value(PyObject* object, std::size_t depth);
  void integer(PyObject* object);
  void text(Kind kind, PyObject* object);
  void data(Kind kind, Bytes bytes, py::handle owner);
  bool try_plain_array(PyObject* object);
  bool try_tensor(PyObject* object);
  void sequence(Kind kind, PyObject* items, std::size_t depth);
  // These two require a ContainerLock on the dict.
  void mapping(PyObject* dict, std::size_t depth);
  void sorted_mapping(PyObject* dict);

  void item(PyObject* dict, PyObject* name, PyObject* child, std::size_t depth);
  void node(PyObject* object, std::size_t depth);
};

class RequestEncoder final : public Encoder {
 public:
  RequestEncoder(cuda::DeviceStore& store, bool exact) : store_(&store), exact_(exact) {}

  void buffer(const StridedView& source, py::handle owner) override;
  void device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) override;

  // Whether data of this size goes into the key as it is. Otherwise its digest does.
  [[nodiscard]] bool keeps(std::size_t size) const { return exact_ || size <= kInlineBytes; }

  // These wait for the stream. Earlier hits' copies on it have then finished, so they also reap.
  void copy_to_host(const cuda::Stream& stream, Bytes device_bytes, std::byte* out) const;
  [[nodiscard]] std::vector<Digest> digest_rows(const cuda::Stream& stream, const std::byte* data,
                                                std::size_t row_bytes, std::size_t rows) const;

  // Keeps the first item of sorted_tree()'s dict from counting towards kInlineBytes.
  void leave_first_item_uncounted() { is_first_item_uncounted_ = true; }

  void digest(const Digest& digest) {
    head_.put_plain(digest);
    data_bytes_ += sizeof digest;
  }

  // Hashes the head from `start` on. The key's `request` points into the head.
  [[nodiscard, gnu::always_inline]] Key key(const Stamp& stamp, std::size_t start = 0) const {
    const Bytes frame = head_.bytes().subspan(start);
    const Digest digest =
        without_gil_if_large(frame.size(), [this, frame] { return store_->digest(frame); });
    return {.digest = with_epoch(digest, stamp.epoch),
            .request = exact_ || data_bytes_ <= kInlineBytes ? frame : Bytes(),
            .stamp = stamp};
  }

  // Replaces a long head with its digest, so that repeating it for each row is cheap. Does nothing
  // in an exact cache.
  void shorten_to_digest();

  // Starts another request in the same head, beginning with a copy of `shared`. Returns its offset.
  std::size_t begin(const RequestEncoder& shared) {
    const std::size_t start = head_.size();
    head_.put(shared.head_.bytes());
    values_ = shared.values_;
    data_bytes_ = shared.data_bytes_;
    return start;
  }

 private:
  [[nodiscard]] bool is_key() const override { return true; }
  [[nodiscard]] std::string_view advice() const override {
    return "\nWith memoize, you can also pass key=, which must return all that affects the answer.";
  }

  cuda::DeviceStore* store_;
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

  void buffer(const StridedView& source, py::handle owner) override;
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

  // These do not need the GIL. Requires: `head` has room for head_size() bytes, `body` for
  // body_size(false), and `device_part` for device_size().
  void write(std::byte* head, std::byte* body) const;
  void add_device_copies(cuda::Transfer& transfer, std::byte* device_part,
                         cuda::Location location) const;

  // The whole encoding as one bytes object: the head's size, the head, padding and the body.
  [[nodiscard]] py::bytes flat(bool with_device_part = true) const;

  // The same bytes as flat(), as a list of buffers. Contiguous data of kZeroCopyBytes or more is
  // not copied: its buffer is a view of the original. Requires: no device buffers.
  [[nodiscard]] py::list pieces() const;

 private:
  struct Buffer {
    StridedView source;
    py::object owner;
  };

  std::vector<Buffer> buffers_;
  std::size_t body_size_ = 0;
  std::vector<DeviceBuffer> device_buffers_;
  std::uint64_t device_size_ = 0;
};

}  // namespace servecore::bind
