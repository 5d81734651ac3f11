// Runs the kernels' own source on the CPU. This checks arithmetic, and proves nothing about a GPU.
//
// A block's threads are fibers. Each runs until it reaches a barrier, and the runnable fiber with
// the lowest number goes next (the highest, with `backwards`). One warp thus gets as far ahead of
// the others as the barriers allow, so a missing barrier gives a wrong result in one order or the
// other.

#include <ucontext.h>

#include <functional>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

namespace cpu {

constexpr unsigned kThreads = 256;
constexpr unsigned kLanes = 32;

struct Index {
  unsigned x;
};

struct Barrier {
  unsigned arrived;
  unsigned passes;
};

struct Fiber {
  ucontext_t context;
  bool finished;
  const Barrier* waits_at;
  unsigned passes_before;
  alignas(16) char stack[32 << 10];
};

Index thread_index, block_index;
Fiber fibers[kThreads];
ucontext_t scheduler;
Barrier block_barrier, warp_barriers[kThreads / kLanes];
std::function<void()> kernel;
bool backwards;

void wait(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[thread_index.x];
  fiber.waits_at = &barrier;
  fiber.passes_before = barrier.passes;
  if (++barrier.arrived == threads) barrier = {0, barrier.passes + 1};
  swapcontext(&fiber.context, &scheduler);
}

bool run_next() {
  for (unsigned i = 0; i < kThreads; ++i) {
    thread_index.x = backwards ? kThreads - 1 - i : i;
    Fiber& fiber = fibers[thread_index.x];
    if (!fiber.finished && (!fiber.waits_at || fiber.waits_at->passes != fiber.passes_before)) {
      swapcontext(&scheduler, &fiber.context);
      return true;
    }
  }
  return false;
}

void run_thread() {
  kernel();
  fibers[thread_index.x].finished = true;
}

void start(Fiber& fiber) {
  fiber.finished = false;
  fiber.waits_at = nullptr;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack;
  fiber.context.uc_stack.ss_size = sizeof fiber.stack;
  fiber.context.uc_link = &scheduler;
  makecontext(&fiber.context, run_thread, 0);
}

// Returns false on a deadlock.
bool launch(unsigned blocks, std::function<void()> body) {
  kernel = body;
  for (block_index.x = 0; block_index.x < blocks; ++block_index.x) {
    block_barrier = {};
    for (Barrier& barrier : warp_barriers) barrier = {};
    for (Fiber& fiber : fibers) start(fiber);
    while (run_next()) {
    }
    for (const Fiber& fiber : fibers) {
      if (!fiber.finished) return false;
    }
  }
  return true;
}

}  // namespace cpu

const cpu::Index& threadIdx = cpu::thread_index;
const cpu::Index& blockIdx = cpu::block_index;

void __syncthreads() { cpu::wait(cpu::block_barrier, cpu::kThreads); }

unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, unsigned bits) {
  // A lane may be one shuffle ahead of another, so shuffles alternate between two sets of slots.
  static unsigned long long slots[2][cpu::kThreads];
  cpu::Barrier& barrier = cpu::warp_barriers[threadIdx.x / cpu::kLanes];
  unsigned long long* offered = slots[barrier.passes % 2];
  offered[threadIdx.x] = value;
  cpu::wait(barrier, cpu::kLanes);
  return offered[threadIdx.x ^ bits];
}

unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

#include "cuda/kernels.cu"

// The kernels are compiled with -fsanitize=kernel-address, set to call the functions below before
// each access and to need no library. An access to the watched memory is a fault if it is
// misaligned, as on a GPU, or if any of its bytes lacks the permission.
namespace watch {

constexpr u8 kRead = 1, kWrite = 2;
u64 start, size, faults;
const u8* permissions;

__attribute__((no_sanitize("kernel-address"))) void check(u64 address, u64 bytes, u8 needed) {
  for (u64 offset = address - start, i = 0; i < bytes; ++i) {
    if (offset + i < size && (address % bytes != 0 || !(permissions[offset + i] & needed)))
      ++faults;
  }
}

}  // namespace watch

extern "C" {

#define WATCH(bytes)                                                                             \
  void __asan_load##bytes##_noabort(u64 address) { watch::check(address, bytes, watch::kRead); } \
  void __asan_store##bytes##_noabort(u64 address) { watch::check(address, bytes, watch::kWrite); }
WATCH(1);
WATCH(2);
WATCH(4);
WATCH(8);
WATCH(16);

void __asan_loadN_noabort(u64 address, u64 bytes) { watch::check(address, bytes, watch::kRead); }
void __asan_storeN_noabort(u64 address, u64 bytes) { watch::check(address, bytes, watch::kWrite); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

// `permissions` has a byte for each of the `size` bytes at `start`.
void prepare(u64 start, u64 size, const u8* permissions, u64 backwards) {
  watch::start = start;
  watch::size = size;
  watch::permissions = permissions;
  watch::faults = 0;
  cpu::backwards = backwards != 0;
}

// These return the number of faults, or -1 for a deadlock.

int run_hash_leaves(u64 blocks, const u8* data, u64 row_bytes, u64 rows, const Secret* secret,
                    u64* digests) {
  const auto body = [=] { hash_leaves(data, row_bytes, rows, *secret, digests); };
  return cpu::launch(blocks, body) ? watch::faults : -1;
}

int run_copy_pieces(u64 blocks, const Piece* pieces) {
  return cpu::launch(blocks, [=] { copy_pieces(pieces); }) ? watch::faults : -1;
}
}
