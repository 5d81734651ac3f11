// Binds encode and decode, for values that are sent elsewhere and not put in the store.
#include "bind/codec/decoder.h"
#include "bind/codec/encoder.h"
#include "bind/codec/hooks.h"

namespace servecore::bind {
namespace {

py::object decode(py::handle flat, py::handle body_owner) {
  const HeldBuffer held(flat);
  return decode_flat(held.bytes(), body_owner);
}

// For error messages, `names` has one name for the tree, or one for each item if it is a tuple.
py::object encode_message(py::handle tree, const py::tuple& names) {
  ResponseEncoder encoder;
  try {
    encoder.tree(tree.ptr());
  } catch (EncodeError& error) {
    std::size_t item = 0;
    if (names.size() > 1 && !error.path.empty()) {
      item = std::stoul(error.path.back().text.substr(1));  // "[INDEX]"
      error.path.pop_back();
    }
    raise_encode_error(error, names[item].cast<std::string>(), "send");
  }
  if (encoder.body_size(false) < kZeroCopyBytes || !encoder.device_buffers().empty()) {
    return encoder.flat();
  }
  return encoder.pieces();
}

}  // namespace

void init_codec(py::module_& module) {
  module.def("install_hooks", [](const py::kwargs& given) {
    const auto hook = [&](const char* name) { return py::object(given[name]).release(); };
    hooks = {.split_node = hook("split_node"),
             .resolve_node = hook("resolve_node"),
             .name_dtype = hook("name_dtype"),
             .parse_dtype = hook("parse_dtype"),
             .find_torch = hook("find_torch"),
             .describe_device_tensor = hook("describe_device_tensor"),
             .export_device_tensor = hook("export_device_tensor"),
             .parse_device_type = hook("parse_device_type")};
  });

  module.def("check_encodable",
             [](py::handle tree) { ResponseEncoder().tree(tree.ptr(), [] { return "value"; }); });

  module.def("encode", [](py::handle tree) {
    ResponseEncoder encoder;
    encoder.tree(tree.ptr(), [] { return "response"; });
    return encoder.flat();
  });

  module.def("encode_message", &encode_message);

  module.def("decode", [](const py::buffer& flat) { return decode(flat, {}); });
  module.def("decode_in_place", [](const py::buffer& flat) { return decode(flat, flat); });
}

}  // namespace servecore::bind
