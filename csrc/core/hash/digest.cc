#include "core/hash/digest.h"

#include <vector>

namespace servecore {

// Each is digest_path.cc, compiled for one instruction set.
extern const DigestPath kBaselineDigest;
extern const DigestPath kAvx2Digest;
extern const DigestPath kAvx512Digest;

std::span<const DigestPath> digest_paths() {
  static const std::vector<DigestPath> paths = [] {
    std::vector<DigestPath> supported;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) supported.push_back(kAvx512Digest);
    if (__builtin_cpu_supports("avx2")) supported.push_back(kAvx2Digest);
#endif
    supported.push_back(kBaselineDigest);
    return supported;
  }();
  return paths;
}

}  // namespace servecore
