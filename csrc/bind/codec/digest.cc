// Converts secrets and digests to and from Python. Also exposes each build of the hash, for tests
// and benchmarks.
#include "bind/codec/digest.h"

#include <algorithm>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"

namespace servecore::bind {
namespace {

const DigestPath& path_named(std::string_view name) {
  for (const DigestPath& path : digest_paths()) {
    if (name == path.name) return path;
  }
  throw py::value_error("this CPU has no digest path named " + std::string(name));
}

py::object digest_of(const py::buffer& data, const py::bytes& given_secret, std::string_view name,
                     std::size_t chunk) {
  const py::buffer_info view = data.request();
  if (PyBuffer_IsContiguous(view.view(), 'C') == 0) throw py::value_error("data is not contiguous");
  const Secret secret = secret_from(given_secret);
  struct Pieces {
    Reader rest;
    std::size_t chunk;
  } pieces{
      Reader({static_cast<const std::byte*>(view.ptr), static_cast<std::size_t>(view.view()->len)}),
      chunk};
  const auto pull = [](void* source, const std::byte** piece) {
    auto& [rest, size] = *static_cast<Pieces*>(source);
    const Bytes next = rest.take(std::min(size, rest.rest().size()));
    *piece = next.data();
    return next.size();
  };
  const Bytes all = pieces.rest.rest();
  const Digest digest = chunk == 0 ? path_named(name).whole(all.data(), all.size(), secret.data())
                                   : path_named(name).in_pieces(pull, &pieces, secret.data());
  return as_int(digest);
}

}  // namespace

Secret secret_from(const py::bytes& given) {
  Secret secret;
  if (contents(given).size() != secret.size()) throw py::value_error("a secret has 192 bytes");
  std::ranges::copy(contents(given), secret.begin());
  return secret;
}

py::object as_int(const Digest& digest) {
  return (py::int_(digest.high) << py::int_(64)) | py::int_(digest.low);
}

void init_digest(py::module_& module) {
  module.def("digest_paths", [] {
    py::list names;
    for (const DigestPath& path : digest_paths()) names.append(path.name);
    return names;
  });
  module.def("digest", &digest_of, py::arg("data"), py::arg("secret"), py::arg("path"),
             py::arg("chunk") = 0);
}

}  // namespace servecore::bind
