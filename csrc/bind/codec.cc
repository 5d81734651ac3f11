// The codec on its own, for responses that travel without being stored.
#include "bind/decoder.h"
#include "bind/encoder.h"
#include "bind/hooks.h"
#include "bind/topics.h"

namespace servecore::bind {

void init_codec(py::module_& module) {
  module.def(
      "install_hooks",
      [](py::object split_node, py::object resolve_node, py::object name_dtype,
         py::object parse_dtype, py::object find_torch) {
        hooks = {split_node.release(), resolve_node.release(), name_dtype.release(),
                 parse_dtype.release(), find_torch.release()};
      },
      py::kw_only(), py::arg("split_node"), py::arg("resolve_node"), py::arg("name_dtype"),
      py::arg("parse_dtype"), py::arg("find_torch"));

  module.def("check_encodable",
             [](py::handle tree) { ResponseEncoder().tree(tree.ptr(), [] { return "value"; }); });

  module.def("encode", [](py::handle tree) {
    ResponseEncoder encoder;
    encoder.tree(tree.ptr(), [] { return "response"; });
    return encoder.flat();
  });

  module.def("decode", [](const py::bytes& flat) {
    return Decoder(Encoded::from_flat(contents(flat))).whole();
  });
}

}  // namespace servecore::bind
