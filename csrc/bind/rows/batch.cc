// One call to a function that is memoized by rows. Constructing the RowBatch hashes each row, looks
// it up, and copies the hits into the output. Python then computes the missing rows and passes them
// to fill() and store(). Only one thread may use a batch at a time.
//
// Each call may come from another thread, or under another CUDA stream. So while rows are missing,
// a call copies on the streams that are current for it, and waits for its copies.
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>

#include "bind/cache/cache_call.h"
#include "bind/cache/call_site.h"
#include "bind/codec/digest.h"
#include "bind/rows/row_input.h"
#include "bind/rows/row_output.h"
#include "bind/tiers/lookup.h"

namespace servecore::bind {
namespace {

// Rows are looked up in groups of this many, so that their misses in the CPU's cache overlap.
constexpr std::size_t kGroupRows = 32;

constexpr std::size_t kLongestInlineKinds = 128;
constexpr const char* kKindsName = "the labels, dtypes and attrs of the rows";

struct Group {
  std::array<Key, kGroupRows> keys;
  std::array<std::size_t, kGroupRows> rows;
  std::size_t size = 0;
};

class RowBatch {
 public:
  // `kinds` names the container type of each column. It is part of the key, since the function may
  // treat a list and a tuple differently.
  RowBatch(py::object site, const py::tuple& args, const py::dict& kwargs, const py::list& columns,
           py::handle kinds, std::optional<std::size_t> mask, py::object read_layout)
      : RowBatch(std::move(site), RowInput(columns_from(columns), mask), args, kwargs, kinds,
                 std::move(read_layout)) {}

  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::optional<std::int64_t> padded_length() const { return padded_length_; }

  // Maps each Key that has no result yet to the list of the rows that have that key.
  [[nodiscard]] const py::dict& missing() const { return missing_; }

  // Looks a missing key up again, without counting. On a hit, fills in its rows and returns true.
  bool peek(py::handle given) {
    const Key& key = key_from(given, call_.cache().store_id).key;
    Pin pin = call_.store().find(key, kUncounted);
    if (!pin && padded_length_) pin = call_.store().find(at_padded_length(key), kUncounted);
    if (!pin) return false;
    output_.use_current_streams();
    DeviceReads reads(call_.store());
    const bool was_set = call_.try_read(key, [&] { set_rows(given, reads.open(pin)); });
    reads.wait();
    return was_set;
  }

  // Fills in a key's rows from an encoded row that another caller computed. Returns false if this
  // process cannot decode it.
  bool set_row(py::handle key, const py::buffer& row) {
    const HeldBuffer held(row);
    output_.use_current_streams();
    DeviceReads reads(call_.store());
    const bool was_set = call_.try_read(key_from(key, call_.cache().store_id).key,
                                        [&] { set_rows(key, reads.open(held.bytes())); });
    reads.wait();
    return was_set;
  }

  // Fills in the rows that a tier had. `row_keys` is None, or maps each key of the lookup to the
  // key that is missing.
  void take(TierLookup& lookup, py::handle row_keys) {
    output_.use_current_streams();
    DeviceReads reads(call_.store());
    const std::uint64_t hits =
        lookup.keep([&](const TierLookup::Found& found) -> std::optional<std::uint64_t> {
          const py::object key = row_keys.is_none() ? keep(found.key.ptr()) : row_keys[found.key];
          if (!missing_.contains(key)) return 0;
          const std::size_t count = py::len(missing_[key]);
          const bool was_set = call_.try_read(key_from(key, call_.cache().store_id).key, [&] {
            const Encoded encoded = Encoded::from_flat(found.encoding);
            set_rows(key, encoded.has_device_part() ? reads.open(found.encoding) : encoded);
          });
          return was_set ? std::optional(count) : std::nullopt;
        });
    reads.wait();
    call_site_from(site_owner_).count_as_hits(static_cast<std::int64_t>(hits));
  }

  // The key's variant from at_padded_length(). Requires: the batch has a mask.
  [[nodiscard]] py::object padded_key(py::handle key) const {
    const std::uint64_t store_id = call_.cache().store_id;
    return new_key(at_padded_length(key_from(key, store_id).key), store_id);
  }

  // Fills in the output from the rows that were computed for `keys`, which start at row `first` of
  // `rows`. Skips a key that is no longer missing. Throws if a row does not fit.
  void fill(const py::list& keys, const ComputedRows& rows, std::size_t first) {
    output_.use_current_streams();
    std::vector<py::object> sources;  // keeps device tensors alive until they are copied
    DeviceReads reads(call_.store());
    for (std::size_t row = 0; row < keys.size(); ++row) {
      if (!missing_.contains(keys[row])) continue;
      ResponseEncoder encoder;
      rows.encode(first + row, encoder);
      for (const DeviceBuffer& buffer : encoder.device_buffers()) sources.push_back(buffer.owner);
      const py::bytes flat = encoder.flat(false);
      for (const py::handle index : missing_[keys[row]]) {
        output_.set_row(index.cast<std::size_t>(),
                        reads.open(contents(flat), encoder.device_buffers()));
      }
      check(PyDict_DelItem(missing_.ptr(), keys[row].ptr()));
    }
    reads.wait();
    filled_from_device_ = !sources.empty();
  }

  // Stores the rows that were computed for `keys`. Requires: fill() accepted them.
  void store(const py::list& keys, const ComputedRows& rows, std::size_t first,
             const std::vector<bool>& need_padded_length, py::handle ttl, std::uint64_t cost_ns) {
    const Store::Lifetime lifetime{.ttl_ns = ttl_from(ttl.ptr(), call_.cache().ttl_ns),
                                   .cost_ns = cost_ns};
    // Each put with device tensors waits for the stream, so such rows go in larger groups.
    const std::size_t rows_per_put = filled_from_device_ ? 1024 : kGroupRows;
    for (std::size_t row = 0; row < keys.size();) {
      std::deque<ResponseEncoder> encoders;
      std::vector<Insertion> insertions;
      for (; row < keys.size() && insertions.size() < rows_per_put; ++row) {
        const Key& key = key_from(keys[row], call_.cache().store_id).key;
        rows.encode(first + row, encoders.emplace_back());
        insertions.push_back({.key = need_padded_length.at(row) ? at_padded_length(key) : key,
                              .response = &encoders.back()});
      }
      call_.put(insertions, lifetime);
    }
  }

  // None if the batch is empty, or while rows are missing. Call it where the output will be used.
  [[nodiscard]] py::object output() {
    if (rows_ == 0 || !missing_.empty()) return py::none();
    if (had_misses_) output_.move_to_current_streams();
    return output_.build();
  }

 private:
  RowBatch(py::object site_owner, RowInput input, const py::tuple& args, const py::dict& kwargs,
           py::handle kinds, py::object read_layout)
      : site_owner_(std::move(site_owner)),
        call_(call_site_from(site_owner_).cache()),
        rows_(input.rows()),
        padded_length_(input.padded_length()),
        output_(rows_, std::move(read_layout)) {
    const std::uint64_t start_ns = now_ns();
    CallSite& site = call_site_from(site_owner_);
    RequestEncoder shared = call_.new_request();
    const Stamp stamp = site.encode(call_, shared, args.ptr(), kwargs.ptr());
    encode_kinds(shared, kinds);
    shared.shorten_to_digest();

    RequestEncoder frames = call_.new_request();
    input.read_device_columns(frames);
    DeviceReads reads(call_.store());
    for (std::size_t next = 0; next < rows_;) {
      Group group = hash_group(input, shared, frames, stamp, next);
      const std::size_t looked_up = group.size;
      look_up(group, reads);
      site.count({.hits = static_cast<std::int64_t>(looked_up - group.size),
                  .misses = static_cast<std::int64_t>(group.size)});
      for (std::size_t i = 0; i < group.size; ++i) add_missing(group.keys[i], group.rows[i]);
      next += looked_up;
    }
    had_misses_ = !missing_.empty();
    if (had_misses_) reads.wait();
    reads.finish();
    call_.store().count(stamp, &Counters::lookup_ns, now_ns() - start_ns);
  }

  // A table's kind lists its columns and categories. Each row's key has only the digest of that,
  // unless the cache is exact.
  void encode_kinds(RequestEncoder& shared, py::handle kinds) {
    RequestEncoder encoder = call_.new_request();
    encoder.tree(kinds.ptr(), [] { return kKindsName; });
    const Bytes encoded = encoder.head().bytes();
    if (encoded.size() <= kLongestInlineKinds || shared.keeps(SIZE_MAX)) {
      return shared.head().put(encoded);
    }
    shared.head().put_plain(Kind::kNone);  // unambiguous: `kinds` is a list
    shared.digest(encoder.key({}).digest);
  }

  // Makes the keys of the next group of rows, starting at row `first`. They point into `frames`.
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
      call_.store().prefetch(group.keys[group.size].digest);
    }
    // The buffer may have moved as it grew.
    for (std::size_t i = 0; i < group.size; ++i) {
      Bytes& request = group.keys[i].request;
      request = frames.head().bytes().subspan(starts[i], request.size());
    }
    return group;
  }

  // Mixes the padded length into a key. A row whose output depends on that length is stored under
  // the result.
  [[nodiscard]] Key at_padded_length(Key key) const {
    const auto [low, high] = with_epoch(key.digest, key.stamp.epoch);
    const std::array words{low, high, static_cast<std::uint64_t>(padded_length_.value())};
    const Digest digest = call_.store().digest(std::as_bytes(std::span(words)));
    key.digest = with_epoch(digest, key.stamp.epoch);
    return key;
  }

  // Copies the hits into the output, and leaves only the misses in the group.
  void look_up(Group& group, DeviceReads& reads) {
    gather(group, group.keys, {.count_miss = !padded_length_}, reads);
    if (!padded_length_) return;
    std::array<Key, kGroupRows> keys;
    for (std::size_t i = 0; i < group.size; ++i) keys[i] = at_padded_length(group.keys[i]);
    gather(group, keys, {}, reads);
  }

  // Looks up keys[i] for the group's i-th row, and removes the hits from the group. `keys` may
  // alias group.keys.
  void gather(Group& group, std::span<const Key> keys, Store::Lookup lookup, DeviceReads& reads) {
    Store& store = call_.store();
    const std::size_t size = std::exchange(group.size, 0);
    for (const Key& key : keys.first(size)) store.prefetch_entry(key.digest);
    for (std::size_t i = 0; i < size; ++i) {
      const Pin pin = store.find(keys[i], lookup);
      if (pin && set_row_from_hit(group.rows[i], keys[i], pin, reads)) continue;
      if (pin) store.retract(keys[i], pin, lookup);
      group.keys[group.size] = group.keys[i];
      group.rows[group.size++] = group.rows[i];
    }
  }

  // Returns false if the entry is unreadable.
  bool set_row_from_hit(std::size_t row, const Key& key, const Pin& pin, DeviceReads& reads) {
    const Encoded encoded{.head = pin.head(), .body = pin.body()};
    if (!encoded.has_device_part()) {
      return call_.try_read(key, [&] { output_.set_row(row, encoded); });
    }
    const bool was_set = call_.try_read(key, [&] { output_.set_row(row, reads.open(pin)); });
    reads.keep(pin);
    return was_set;
  }

  void add_missing(const Key& key, std::size_t row) {
    const py::object owned = new_key(key, call_.cache().store_id);
    PyObject* rows = PyDict_SetDefault(missing_.ptr(), owned.ptr(), py::list().ptr());
    if (rows == nullptr) throw py::error_already_set();
    check(PyList_Append(rows, py::int_(row).ptr()));
  }

  void set_rows(py::handle key, const Encoded& encoded) {
    const py::object rows = missing_[key];
    for (const py::handle row : rows) output_.set_row(row.cast<std::size_t>(), encoded);
    check(PyDict_DelItem(missing_.ptr(), key.ptr()));
  }

  py::object site_owner_;  // keeps the cache alive
  CacheCall call_;
  std::size_t rows_;
  std::optional<std::int64_t> padded_length_;
  RowOutput output_;
  py::dict missing_;
  bool had_misses_ = false;
  bool filled_from_device_ = false;
};

// One digest of a whole call, which an invalidation does not change. Looks nothing up.
py::object digest_rows(py::handle site_object, const py::tuple& args, const py::dict& kwargs,
                       const py::list& columns, py::handle kinds) {
  CallSite& site = call_site_from(site_object);
  const CacheCall call(site.cache());
  RowInput input(columns_from(columns), std::nullopt);
  RequestEncoder encoder = call.new_request();
  site.encode(call, encoder, args.ptr(), kwargs.ptr());
  encoder.tree(kinds.ptr(), [] { return kKindsName; });
  input.read_device_columns(encoder);
  for (std::size_t row = 0; row < input.rows(); ++row) input.encode(encoder, row);
  return as_int(encoder.key({}).digest);
}

}  // namespace

void init_batch(py::module_& module) {
  module.def("digest_rows", &digest_rows);
  py::class_<TableView>(module, "TableView")
      .def(py::init<const py::list&, std::int64_t>())
      .def("schema", &TableView::schema)
      .def("contents", &TableView::contents);
  py::class_<ComputedRows>(module, "ComputedRows")
      .def(py::init<const py::bytes&, const py::list&, std::size_t>())
      .def("flat", &ComputedRows::flat);
  py::class_<RowBatch>(module, "RowBatch")
      .def(py::init<py::object, const py::tuple&, const py::dict&, const py::list&, py::handle,
                    std::optional<std::size_t>, py::object>())
      .def_property_readonly("rows", &RowBatch::rows)
      .def_property_readonly("padded_length", &RowBatch::padded_length)
      .def_property_readonly("missing", &RowBatch::missing)
      .def("peek", &RowBatch::peek)
      .def("set_row", &RowBatch::set_row)
      .def("take", &RowBatch::take)
      .def("padded_key", &RowBatch::padded_key)
      .def("fill", &RowBatch::fill)
      .def("store", &RowBatch::store)
      .def("output", &RowBatch::output);
}

}  // namespace servecore::bind
