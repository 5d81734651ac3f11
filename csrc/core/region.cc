#include "core/region.h"

#include <sys/mman.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace servecore {
namespace {

std::byte* map_private(std::size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(),
                            "cannot map " + std::to_string(bytes) + " bytes for the cache");
  }
  // Lookups land anywhere in the region, so small pages would cost a TLB miss each. Only a hint.
  madvise(address, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(address);
}

}  // namespace

Region::Region(std::size_t bytes) : address_(map_private(bytes)), size_(bytes) {}

Region::~Region() { munmap(address_, size_); }

}  // namespace servecore
