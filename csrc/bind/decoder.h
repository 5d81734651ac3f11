// Turns the encoding of format.h back into a tree. The input is treated as hostile: every length
// is checked against the bytes that are there, and nothing is imported because the bytes name it.
#pragma once

#include "bind/cursor.h"
#include "bind/format.h"
#include "bind/python.h"

namespace servecore::bind {

struct Encoded {
  Bytes head;
  Bytes body;

  // Splits what ResponseEncoder::flat() made.
  static Encoded from_flat(Bytes flat);
};

class Decoder {
 public:
  // With a `lender`, NumPy arrays are read-only views of the body, and keep the lender alive.
  explicit Decoder(const Encoded& encoded, py::handle lender = {});

  // The one tree that the encoding holds.
  py::object whole();

  // These read an encoding part by part.
  Reader& head() { return head_; }
  py::object value(std::size_t depth = 0);
  Bytes buffer(std::size_t size);
  void expect_end() const;

 private:
  Py_ssize_t count();
  Bytes data();
  py::object name(std::size_t depth);
  py::object sequence(PyObject* (*make)(Py_ssize_t), std::size_t depth);
  py::object node(std::size_t depth);
  py::object tensor(Kind kind);

  Reader head_;
  Reader body_;
  std::size_t body_size_;
  std::size_t values_ = 0;
  py::handle lender_;
};

// Runs `read`, and returns false if it found its input unreadable. Errors that are not about the
// input, such as KeyboardInterrupt and MemoryError, pass through.
template <class Read>
[[gnu::always_inline]] inline bool readable(Read&& read) {
  try {
    read();
    return true;
  } catch (const Malformed&) {
    return false;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    return false;
  }
}

}  // namespace servecore::bind
