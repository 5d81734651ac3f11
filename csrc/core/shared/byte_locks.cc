#include "core/shared/byte_locks.h"

#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <utility>

namespace servecore {
namespace {

struct flock one_byte(std::int64_t byte, short type) {
  struct flock range{};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = byte;
  range.l_len = 1;
  return range;
}

}  // namespace

// Reopens the file through /proc. dup() would share the open file description, and the file's name
// may have been unlinked.
ByteLocks::ByteLocks(int segment_fd)
    : fd_(open(("/proc/self/fd/" + std::to_string(segment_fd)).c_str(), O_RDWR | O_CLOEXEC)) {}

ByteLocks::ByteLocks(ByteLocks&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

ByteLocks& ByteLocks::operator=(ByteLocks&& other) noexcept {
  std::swap(fd_, other.fd_);
  return *this;
}

ByteLocks::~ByteLocks() {
  if (is_open()) close(fd_);
}

bool ByteLocks::try_lock(std::int64_t byte) const {
  struct flock range = one_byte(byte, F_WRLCK);
  return fcntl(fd_, F_OFD_SETLK, &range) == 0;
}

void ByteLocks::unlock(std::int64_t byte) const {
  struct flock range = one_byte(byte, F_UNLCK);
  fcntl(fd_, F_OFD_SETLK, &range);
}

bool ByteLocks::is_locked_by_other(std::int64_t byte) const {
  struct flock range = one_byte(byte, F_WRLCK);
  return fcntl(fd_, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace servecore
