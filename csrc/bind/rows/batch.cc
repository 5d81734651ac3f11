// One call to a function that is memoized by rows. Making the Batch hashes every row, looks it up
// and gathers the hits; Python then computes the missing rows and hands them in.
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>

#include "bind/cache/cache_call.h"
#include "bind/cache/call_site.h"
#include "bind/rows/row_input.h"
#include "bind/rows/row_output.h"

namespace servecore::bind {
namespace {

// Rows are looked up in groups, so that the lock is taken once for many and their cache misses
// overlap, while few entries are pinned at a time.
constexpr std::size_t kGroupRows = 32;

struct Group {
  std::array<Key, kGroupRows> keys;
  std::array<std::size_t, kGroupRows> rows;
  std::size_t size = 0;
};

class Batch {
 public:
  // `kinds` describes the containers that the columns came in, which a function may tell apart.
  Batch(py::object site, const py::tuple& args, const py::dict& kwargs, const py::list& columns,
        py::handle kinds, std::optional<std::size_t> mask, py::object read_layout)
      : Batch(std::move(site), RowInput(columns_from(columns), mask), args, kwargs, kinds,
              std::move(read_layout)) {}

  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::optional<std::int64_t> padded_length() const { return padded_length_; }

  // Each Key that is still to be placed, with the list of the rows that have it.
  [[nodiscard]] const py::dict& missing() const { return missing_; }

  // A second look, for a key whose miss is already counted. Returns whether it placed its rows.
  bool peek(py::handle given) {
    const Key& key = key_from(given, access_.cache().origin).key;
    Pin pin = access_.store().find(key, kUncounted);
    if (!pin && padded_length_) pin = access_.store().find(at_padded_length(key), kUncounted);
    if (!pin) return false;
    DeviceReads reads(access_.store());
    const bool placed = readable([&] { place_encoded(given, reads.open(pin)); });
    reads.wait();
    return placed;
  }

  // Takes a row that another caller computed. Returns false if it is unreadable here.
  bool place(py::handle key, const py::buffer& row) {
    const HeldBuffer held(row);
    DeviceReads reads(access_.store());
    const bool placed = readable([&] { place_encoded(key, reads.open(held.bytes())); });
    reads.wait();
    return placed;
  }

  // The other key that a row may be stored under. Requires: a mask.
  [[nodiscard]] py::object padded_key(py::handle key) const {
    const std::uint64_t origin = access_.cache().origin;
    return new_key(at_padded_length(key_from(key, origin).key), origin);
  }

  // Takes the rows computed for these keys. Stores none unless all fit the output.
  void deliver(const py::list& keys, const Rows& rows, const std::vector<bool>& need_padded_length,
               py::handle ttl, std::uint64_t cost_ns) {
    DeviceReads reads(access_.store());
    std::vector<py::object> sources;  // device tensors that the copies have yet to read
    for (std::size_t row = 0; row < keys.size(); ++row) {
      ResponseEncoder encoder;
      rows.encode(row, encoder);
      for (const DeviceBuffer& buffer : encoder.device_buffers()) sources.push_back(buffer.owner);
      const py::bytes flat = encoder.flat(false);
      for (const py::handle place : missing_[keys[row]]) {
        output_.place(place.cast<std::size_t>(),
                      reads.open(contents(flat), encoder.device_buffers()));
      }
      check(PyDict_DelItem(missing_.ptr(), keys[row].ptr()));
    }
    reads.wait();

    const Store::Lifetime lifetime{.ttl_ns = ttl_from(ttl.ptr(), access_.cache().ttl_ns),
                                   .cost_ns = cost_ns};
    // Each group with device tensors costs a wait for the stream.
    const std::size_t at_once = sources.empty() ? kGroupRows : 1024;
    for (std::size_t row = 0; row < keys.size();) {
      std::deque<ResponseEncoder> encoders;
      std::vector<Insertion> insertions;
      for (; row < keys.size() && insertions.size() < at_once; ++row) {
        const Key& key = key_from(keys[row], access_.cache().origin).key;
        rows.encode(row, encoders.emplace_back());
        insertions.push_back({.key = need_padded_length.at(row) ? at_padded_length(key) : key,
                              .response = &encoders.back()});
      }
      access_.put(insertions, lifetime);
    }
  }

  // None if the batch is empty, or while rows are missing.
  [[nodiscard]] py::object output() const {
    return rows_ == 0 || !missing_.empty() ? py::none() : output_.build();
  }

 private:
  Batch(py::object site_owner, RowInput input, const py::tuple& args, const py::dict& kwargs,
        py::handle kinds, py::object read_layout)
      : site_owner_(std::move(site_owner)),
        access_(call_site_from(site_owner_).cache()),
        rows_(input.rows()),
        padded_length_(input.padded_length()),
        output_(rows_, std::move(read_layout)) {
    const std::uint64_t start_ns = now_ns();
    CallSite& site = call_site_from(site_owner_);
    RequestEncoder shared = access_.new_request();
    const Stamp stamp = site.encode(access_, shared, args.ptr(), kwargs.ptr());
    shared.tree(kinds.ptr(), [] { return "the rows' containers"; });
    shared.condense();

    RequestEncoder frames = access_.new_request();
    input.read_device_columns(frames);
    DeviceReads reads(access_.store());
    for (std::size_t next = 0; next < rows_;) {
      Group group = hash_group(input, shared, frames, stamp, next);
      const std::size_t looked_up = group.size;
      look_up(group, reads);
      site.hits += looked_up - group.size;
      site.misses += group.size;
      for (std::size_t i = 0; i < group.size; ++i) note_missing(group.keys[i], group.rows[i]);
      next += looked_up;
    }
    // The function may change the current stream, and nothing later waits for a list's hits.
    if (!missing_.empty() && output_.has_list()) reads.wait();
    reads.finish();
    access_.store().count(stamp, &Counters::lookup_ns, now_ns() - start_ns);
  }

  // The keys point into `frames`.
  Group hash_group(RowInput& input, const RequestEncoder& shared, RequestEncoder& frames,
                   const Stamp& stamp, std::size_t first) const {
    Group group;
    std::array<std::size_t, kGroupRows> starts;
    frames.head().clear();
    for (; group.size < kGroupRows && first + group.size < rows_; ++group.size) {
      starts[group.size] = frames.begin(shared);
      input.encode(frames, first + group.size);
      group.keys[group.size] = frames.key(stamp, starts[group.size]);
      group.rows[group.size] = first + group.size;
      access_.store().prefetch(group.keys[group.size].digest);
    }
    // The buffer may have moved as it grew.
    for (std::size_t i = 0; i < group.size; ++i) {
      Bytes& request = group.keys[i].request;
      request = frames.head().bytes().subspan(starts[i], request.size());
    }
    return group;
  }

  // A row whose output depends on the padded length is stored under this key instead.
  [[nodiscard]] Key at_padded_length(Key key) const {
    const auto [low, high] = with_epoch(key.digest, key.stamp.epoch);
    const std::array words{low, high, static_cast<std::uint64_t>(padded_length_.value())};
    const Digest digest = access_.store().digest(std::as_bytes(std::span(words)));
    key.digest = with_epoch(digest, key.stamp.epoch);
    return key;
  }

  // Places the hits, and leaves the misses in the group.
  void look_up(Group& group, DeviceReads& reads) {
    gather(group, group.keys, {.count_miss = !padded_length_}, reads);
    if (!padded_length_) return;
    std::array<Key, kGroupRows> keys;
    for (std::size_t i = 0; i < group.size; ++i) keys[i] = at_padded_length(group.keys[i]);
    gather(group, keys, {}, reads);
  }

  // `keys` are what to look up for the group's rows. They may be the group's own.
  void gather(Group& group, std::span<const Key> keys, Store::Lookup lookup, DeviceReads& reads) {
    Store& store = access_.store();
    std::array<Pin, kGroupRows> pins;
    const std::size_t size = std::exchange(group.size, 0);
    for (std::size_t begin = 0; begin < size;) {
      const std::size_t count =
          store.find(keys.subspan(begin, size - begin), std::span(pins).subspan(begin), lookup);
      for (std::size_t i = begin; i < begin + count; ++i) {
        const Pin& pin = pins[i];
        if (pin && place_hit(group.rows[i], pin, reads)) continue;
        if (pin) store.retract(keys[i], pin, lookup);
        group.keys[group.size] = group.keys[i];
        group.rows[group.size++] = group.rows[i];
      }
      store.release(std::span(pins).subspan(begin, count));
      begin += count;
    }
  }

  // Returns false if the entry is unreadable.
  bool place_hit(std::size_t row, const Pin& pin, DeviceReads& reads) {
    const Encoded encoded{.head = pin.head(), .body = pin.body()};
    if (!encoded.has_device_part()) return readable([&] { output_.place(row, encoded); });
    const bool placed = readable([&] { output_.place(row, reads.open(pin)); });
    reads.keep(pin);
    return placed;
  }

  void note_missing(const Key& key, std::size_t row) {
    const py::object owned = new_key(key, access_.cache().origin);
    PyObject* rows = PyDict_SetDefault(missing_.ptr(), owned.ptr(), py::list().ptr());
    if (rows == nullptr) throw py::error_already_set();
    check(PyList_Append(rows, py::int_(row).ptr()));
  }

  void place_encoded(py::handle key, const Encoded& encoded) {
    const py::object rows = missing_[key];
    for (const py::handle row : rows) output_.place(row.cast<std::size_t>(), encoded);
    check(PyDict_DelItem(missing_.ptr(), key.ptr()));
  }

  py::object site_owner_;  // keeps the cache alive
  Access access_;
  std::size_t rows_;
  std::optional<std::int64_t> padded_length_;
  RowOutput output_;
  py::dict missing_;
};

}  // namespace

void init_batch(py::module_& module) {
  py::class_<Rows>(module, "Rows")
      .def(py::init<const py::bytes&, const py::list&, std::size_t>())
      .def("flat", &Rows::flat);
  py::class_<Batch>(module, "Batch")
      .def(py::init<py::object, const py::tuple&, const py::dict&, const py::list&, py::handle,
                    std::optional<std::size_t>, py::object>())
      .def_property_readonly("rows", &Batch::rows)
      .def_property_readonly("padded_length", &Batch::padded_length)
      .def_property_readonly("missing", &Batch::missing)
      .def("peek", &Batch::peek)
      .def("place", &Batch::place)
      .def("padded_key", &Batch::padded_key)
      .def("deliver", &Batch::deliver)
      .def("output", &Batch::output);
}

}  // namespace servecore::bind
