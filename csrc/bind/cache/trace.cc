// Binds the recording of a store's requests, and their replay. Records cross as plain bytes.
#include <memory>

#include "bind/python/gil.h"
#include "core/eviction/policies.h"
#include "core/recording.h"
#include "core/replay.h"
#include "cuda/device_store.h"

namespace servecore::bind {
namespace {

std::unique_ptr<Recording> new_recording(cuda::DeviceStore& store) {
  return without_gil([&] { return std::make_unique<Recording>(store); });
}

py::tuple take(Recording& recording, unsigned sample_shift) {
  const auto [records, totals] = without_gil([&] { return recording.take(sample_shift); });
  return py::make_tuple(py::bytes(as_text(std::as_bytes(std::span(records)))),
                        py::make_tuple(totals.requests, totals.cost_ns, totals.lost));
}

// Requires: `records` is an aligned array of TraceRecords, whose costs fit a uint64_t.
py::tuple replay_records(const py::buffer& records, std::size_t size, std::string_view policy,
                         double shrink) {
  const HeldBuffer held(records);
  const std::span trace(reinterpret_cast<const TraceRecord*>(held.bytes().data()),
                        held.bytes().size() / sizeof(TraceRecord));
  const Misses misses =
      without_gil([&] { return replay(trace, size, policy_named(policy), shrink); });
  return py::make_tuple(misses.count, misses.cost_ns);
}

}  // namespace

void init_trace(py::module_& module) {
  py::class_<Recording>(module, "Recording")
      .def(py::init(&new_recording), py::keep_alive<1, 2>())
      .def("take", &take)
      .def("stop", [](Recording& recording) { without_gil([&] { recording.stop(); }); })
      .def("close", [](Recording& recording) { without_gil([&] { recording.close(); }); });
  module.def("replay", &replay_records);
}

}  // namespace servecore::bind
