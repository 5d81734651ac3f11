#include "core/memory/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace servecore {
namespace {

std::byte* map(std::size_t bytes, int fd) {
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (address == MAP_FAILED) {
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(),
                            "cannot map " + std::to_string(bytes) + " bytes for the cache");
  }
  // Lookups touch the region at random, so with small pages each would cost a TLB miss. The kernel
  // may ignore this hint.
  madvise(address, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(address);
}

}  // namespace

Region::Region(std::size_t bytes) : Region(bytes, -1) {}

Region::Region(std::size_t bytes, int fd) : address_(map(bytes, fd)), size_(bytes) {
  if (fd < 0) return;
  fd_ = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (fd_ >= 0) return;
  const int cause = errno;
  munmap(address_, size_);
  throw std::system_error(cause, std::generic_category(), "cannot keep the shared cache open");
}

Region::~Region() {
  munmap(address_, size_);
  if (fd_ >= 0) close(fd_);
}

}  // namespace servecore
