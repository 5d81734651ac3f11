#include "bind/rows/table_view.h"

namespace servecore::bind {
namespace {

Field view_array(py::handle object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_Check(object.ptr()) || PyArray_NDIM(array) != 1 ||
      PyDataType_REFCHK(PyArray_DESCR(array))) {
    throw py::type_error("a column must be a one-dimensional array of plain data");
  }
  Field field;
  field.length = PyArray_DIM(array, 0);
  field.width = static_cast<std::size_t>(PyArray_ITEMSIZE(array));
  field.stride = PyArray_STRIDE(array, 0);
  field.values = static_cast<const std::byte*>(PyArray_DATA(array));
  return field;
}

bool is_contiguous(const Field& field) {
  return field.length < 2 || std::cmp_equal(field.stride, field.width);
}

// SciPy lets a program assign anything to a matrix's arrays, so the offsets are checked.
Field view_ragged(const py::tuple& pair) {
  const Field offsets = view_array(pair[0]);
  Field field = view_array(pair[1]);
  const std::int64_t elements = field.length;
  bool valid =
      is_contiguous(offsets) && is_contiguous(field) && (offsets.width == 4 || offsets.width == 8);
  field.layout = Field::Layout::kRagged;
  field.length = offsets.length - 1;
  field.offsets = offsets.values;
  field.offset_width = offsets.width;
  for (std::int64_t i = 0, last = 0; valid && i < offsets.length; ++i) {
    const std::int64_t offset = field.offset_at(i);
    valid = std::exchange(last, offset) <= offset && offset <= elements;
  }
  if (!valid) throw py::value_error("its row offsets do not fit its values");
  return field;
}

}  // namespace

TableView::TableView(const py::list& sources, std::int64_t rows) : owners_(sources), rows_(rows) {
  sources_.reserve(owners_.size());
  for (const py::handle source : owners_) {
    std::vector<Field>& chunks = sources_.emplace_back().chunks;
    if (PyArray_Check(source.ptr())) {
      chunks.push_back(view_array(source));
    } else if (PyTuple_Check(source.ptr())) {
      chunks.push_back(view_ragged(py::reinterpret_borrow<py::tuple>(source)));
    } else {
      chunks = read_stream(source);
    }
    std::int64_t length = 0;
    for (const Field& chunk : chunks) length += chunk.length;
    if (length != rows) throw py::value_error("its columns have different lengths");
  }
}

std::vector<Field> TableView::read_stream(py::handle exporter) {
  const py::object capsule = exporter.attr("__arrow_c_stream__")();
  auto* stream =
      static_cast<arrow::Stream*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_array_stream"));
  if (stream == nullptr) raise_current();
  const auto check_stream = [stream](int status) {
    if (status == 0) return;
    const char* reason = stream->get_last_error(stream);
    throw py::value_error(reason == nullptr ? "its Arrow stream failed" : reason);
  };
  arrow::Owned<arrow::Schema> schema;
  check_stream(stream->get_schema(stream, &schema));
  write_schema(schema_, schema);

  // Dictionaries that repeat those of the chunk before are left out, so chunking changes no key.
  std::vector<Field> chunks;
  std::string previous;
  while (true) {
    arrow::Array& array = arrays_.emplace_back();
    check_stream(stream->get_next(stream, &array));
    if (array.release == nullptr) break;
    written_.clear();
    chunks.emplace_back(Field::from_arrow(schema, array)).write_dictionaries(written_);
    if (as_text(written_.bytes()) == previous) continue;
    previous = as_text(written_.bytes());
    schema_.put_framed(written_.bytes());
  }
  schema_.put_count(0);
  return chunks;
}

void TableView::write_row(std::int64_t row) {
  for (Source& source : sources_) {
    if (row < source.first_row) {
      source.chunk = 0;
      source.first_row = 0;
    }
    while (row - source.first_row >= source.chunks[source.chunk].length) {
      source.first_row += source.chunks[source.chunk++].length;
    }
    source.chunks[source.chunk].write(written_, row - source.first_row);
  }
}

Bytes TableView::row(std::size_t row) {
  written_.clear();
  write_row(static_cast<std::int64_t>(row));
  return written_.bytes();
}

py::bytes TableView::contents() {
  written_.clear();
  written_.put_framed(schema_.bytes());
  for (std::int64_t row = 0; row < rows_; ++row) write_row(row);
  return {as_text(written_.bytes())};
}

}  // namespace servecore::bind
