// The two CUDA kernels. NVRTC compiles this text at run time, so it includes no headers.
//
// Both kernels need a 1-D grid of blocks of kThreads threads. Both accept any alignment, and touch
// no byte outside the ranges that they are given. The `digests` and `pieces` arrays are in host
// memory, where every access crosses the bus, so each block accesses its part of them only once.

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kThreads = 256;
constexpr u32 kLanes = 32;
constexpr u32 kWarps = kThreads / kLanes;
constexpr u32 kSecretBytes = 192;

struct Secret {
  u64 words[kSecretBytes / 8];
};

struct Piece {
  u8* to;
  const u8* from;
  u64 size;
};

namespace {

// The widest load that a thread can make.
struct alignas(16) Pair {
  u64 even;
  u64 odd;
};

constexpr u32 kLeaf = 16384;
constexpr u32 kStripe = 64;
constexpr u32 kSecretStep = 8;
constexpr u32 kBlock = 1024;
constexpr u32 kHalfBlock = kLanes * sizeof(Pair);

constexpr u64 kPrime32 = 0x9E3779B1;
constexpr u64 kPrime64Low = 0x9E3779B185EBCA87;
constexpr u64 kPrime64High = 0xC2B2AE3D27D4EB4F;

__device__ u64 initial(u32 accumulator) {
  const Pair pair = accumulator < 2   ? Pair{0xC2B2AE3D, kPrime64Low}
                    : accumulator < 4 ? Pair{kPrime64High, 0x165667B19E3779F9}
                    : accumulator < 6 ? Pair{0x85EBCA77C2B2AE63, 0x85EBCA77}
                                      : Pair{0x27D4EB2F165667C5, kPrime32};
  return accumulator % 2 == 0 ? pair.even : pair.odd;
}

template <class Unit>
__device__ bool aligned(u64 address) {
  return address % sizeof(Unit) == 0;
}

// Requires: `from` is aligned for Unit.
template <class Unit>
__device__ u64 load_word(const u8* from) {
  u64 word = 0;
#pragma unroll
  for (u32 i = 0; i < 8 / sizeof(Unit); ++i) {
    word |= u64(reinterpret_cast<const Unit*>(from)[i]) << (8 * sizeof(Unit) * i);
  }
  return word;
}

template <class Unit>
__device__ Pair load_pair(const u8* from) {
  if constexpr (sizeof(Unit) == sizeof(Pair)) {
    return *reinterpret_cast<const Pair*>(from);
  } else {
    return {load_word<Unit>(from), load_word<Unit>(from + 8)};
  }
}

// The eight bytes at `offset`, which must not be a multiple of eight.
__device__ u64 straddling_word(const Secret& secret, u32 offset) {
  const u32 shift = offset % 8 * 8;
  return (secret.words[offset / 8] >> shift) | (secret.words[offset / 8 + 1] << (64 - shift));
}

// The `value` of the lane whose number differs from this one's in `bit`. Every lane must call it.
__device__ u64 exchange(u64 value, u32 bit) { return __shfl_xor_sync(0xFFFFFFFF, value, bit); }

__device__ u64 multiply_halves(u64 word) { return u64(u32(word)) * u32(word >> 32); }

// XXH3-128 of more than 240 bytes, written from the specification, as one lane of a warp sees it.
//
// Between two scrambles XXH3 only adds, so a block's 16 stripes can be taken at once. A lane loads
// 16 bytes from each half of the block, which makes the warp's loads contiguous:
//
//   bit of the lane's number:    4   3   2   1   0
//   what it loads:             [ stripe    | pair  ]    and the same of stripe + 8
//   the accumulator it keeps:  [ copy  |odd| pair  ]    number 2 * pair + odd
//
// The four copies of an accumulator are always equal.
class Hasher {
 public:
  __device__ Hasher(const Secret& secret, u32 lane)
      : secret_(secret),
        lane_(lane),
        odd_(lane / 4 % 2),
        number_(2 * (lane % 4) + odd_),
        accumulator_(initial(number_)) {}

  // Adds every stripe but the last, with the loads of kDepth blocks in flight.
  // Requires: `data` is aligned for Unit.
  template <class Unit, u32 kDepth>
  __device__ void add_stripes(const u8* data, u32 size) {
    const u32 end = (size - 1) / kStripe * kStripe;
    const u64* words = secret_.words + lane_ / 4 + 2 * (lane_ % 4);
    const u32 half = kHalfBlock / kStripe * kSecretStep / 8;
    const Pair keys[2] = {{words[0], words[1]}, {words[half], words[half + 1]}};
    const u64 scramble_key = secret_.words[(kSecretBytes - kStripe) / 8 + number_];

#pragma unroll 1
    for (u32 start = 0; start < end; start += kDepth * kBlock) {
      const u32 mine = start + lane_ * sizeof(Pair);
      Pair loaded[2 * kDepth];
#pragma unroll
      for (u32 i = 0; i < 2 * kDepth; ++i) {
        const bool inside = mine + i * kHalfBlock < end;
        loaded[i] = inside ? load_pair<Unit>(data + mine + i * kHalfBlock) : Pair{};
      }
#pragma unroll
      for (u32 block = 0; block < kDepth; ++block) {
        Pair sum{};
#pragma unroll
        for (u32 i = 2 * block; i < 2 * block + 2; ++i) {
          if (mine + i * kHalfBlock < end) {
            sum.even += loaded[i].odd + multiply_halves(loaded[i].even ^ keys[i % 2].even);
            sum.odd += loaded[i].even + multiply_halves(loaded[i].odd ^ keys[i % 2].odd);
          }
        }
        accumulator_ += over_stripes(sum);
        if (start + (block + 1) * kBlock <= end) {
          accumulator_ = (accumulator_ ^ (accumulator_ >> 47) ^ scramble_key) * kPrime32;
        }
      }
    }
  }

  // Adds the last 64 bytes, and returns the digest's low half in lane 0 and its high half in 8.
  __device__ u64 finish(const u8* data, u32 size) {
    const u32 last_key = kSecretBytes - kStripe - 7;
    const u64 word = load_word<u8>(data + size - kStripe + 8 * number_);
    accumulator_ += multiply_halves(word ^ straddling_word(secret_, last_key + 8 * number_));
    accumulator_ += exchange(word, 4);

    const bool high = (lane_ & 8) != 0;
    const u32 merge_key = high ? kSecretBytes - kStripe - 11 : 11;
    const u64 keyed = accumulator_ ^ straddling_word(secret_, merge_key + 8 * number_);
    const u64 neighbour = exchange(keyed, 4);
    u64 hash = (keyed * neighbour) ^ __umul64hi(keyed, neighbour);
    hash += exchange(hash, 1);
    hash += exchange(hash, 2);
    hash += high ? ~(size * kPrime64High) : size * kPrime64Low;
    hash = (hash ^ (hash >> 37)) * 0x165667919E3779F9;
    return hash ^ (hash >> 32);
  }

 private:
  // Sums this lane's accumulator over the warp. A lane first exchanges the word that it does not
  // keep, which halves the number of shuffles.
  __device__ u64 over_stripes(Pair sum) const {
    u64 total = (odd_ ? sum.odd : sum.even) + exchange(odd_ ? sum.even : sum.odd, 4);
    total += exchange(total, 8);
    return total + exchange(total, 16);
  }

  const Secret& secret_;
  const u32 lane_;
  const u32 odd_;
  const u32 number_;
  u64 accumulator_;
};

__device__ u64 hash_leaf(const u8* data, u32 size, const Secret& secret, u32 lane) {
  Hasher hasher(secret, lane);
  // Narrow loads need more registers, and the kernel is allotted what its worst path needs. So
  // those paths keep fewer loads in flight.
  if (aligned<Pair>(u64(data))) {
    hasher.add_stripes<Pair, 4>(data, size);
  } else if (aligned<u32>(u64(data))) {
    hasher.add_stripes<u32, 2>(data, size);
  } else {
    hasher.add_stripes<u8, 1>(data, size);
  }
  return hasher.finish(data, size);
}

// Copies with the whole block. Requires: the two addresses are equal modulo the size of Unit.
template <class Unit>
__device__ void copy(u8* to, const u8* from, u32 size) {
  constexpr u32 kDepth = 4;
  const u32 gap = -u64(to) % sizeof(Unit);
  const u32 head = gap < size ? gap : size;
  const u32 units = (size - head) / sizeof(Unit);
  const u32 tail = head + units * sizeof(Unit);

  for (u32 first = threadIdx.x; first < units; first += kDepth * kThreads) {
    Unit loaded[kDepth] = {};
#pragma unroll
    for (u32 i = 0; i < kDepth; ++i) {
      const u32 unit = first + i * kThreads;
      if (unit < units) loaded[i] = reinterpret_cast<const Unit*>(from + head)[unit];
    }
#pragma unroll
    for (u32 i = 0; i < kDepth; ++i) {
      const u32 unit = first + i * kThreads;
      if (unit < units) reinterpret_cast<Unit*>(to + head)[unit] = loaded[i];
    }
  }
  if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
  if (tail + threadIdx.x < size) to[tail + threadIdx.x] = from[tail + threadIdx.x];
}

}  // namespace

// Hashes the leaves of `rows` contiguous rows, one warp to a leaf. A row has
// max(1, row_bytes / kLeaf) leaves, of which the last takes the remainder too. The low and high
// halves of leaf i's XXH3-128 go to digests[2 * i] and digests[2 * i + 1].
// Requires: row_bytes > 240, and a block for every kWarps leaves.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    hash_leaves(const u8* __restrict__ data, u64 row_bytes, u64 rows, Secret secret, u64* digests) {
  __shared__ Secret shared_secret;
  __shared__ u64 halves[2 * kWarps];
  if (threadIdx.x < kSecretBytes / 8) shared_secret.words[threadIdx.x] = secret.words[threadIdx.x];
  __syncthreads();

  const u32 warp = threadIdx.x / kLanes;
  const u32 lane = threadIdx.x % kLanes;
  const u64 row_leaves = row_bytes < kLeaf ? 1 : row_bytes / kLeaf;
  const u64 leaves = rows * row_leaves;
  const u64 first = u64(blockIdx.x) * kWarps;
  if (first + warp < leaves) {
    const u64 row = (first + warp) / row_leaves;
    const u64 leaf = (first + warp) % row_leaves;
    const u32 size = leaf + 1 < row_leaves ? kLeaf : row_bytes - leaf * kLeaf;
    const u64 half = hash_leaf(data + row * row_bytes + leaf * kLeaf, size, shared_secret, lane);
    if (lane == 0 || lane == 8) halves[2 * warp + lane / 8] = half;
  }
  __syncthreads();

  if (threadIdx.x < 2 * kWarps && first + threadIdx.x / 2 < leaves) {
    digests[2 * first + threadIdx.x] = halves[threadIdx.x];
  }
}

// Block b copies pieces[b]. Requires: each is under 2 GiB, and none writes what another touches.
extern "C" __global__ void __launch_bounds__(kThreads) copy_pieces(const Piece* pieces) {
  __shared__ u64 fields[sizeof(Piece) / 8];
  if (threadIdx.x < sizeof(Piece) / 8) {
    fields[threadIdx.x] = reinterpret_cast<const u64*>(pieces + blockIdx.x)[threadIdx.x];
  }
  __syncthreads();

  const Piece piece{reinterpret_cast<u8*>(fields[0]), reinterpret_cast<u8*>(fields[1]), fields[2]};
  const u64 distance = u64(piece.to) - u64(piece.from);
  if (aligned<Pair>(distance)) {
    copy<Pair>(piece.to, piece.from, piece.size);
  } else if (aligned<u32>(distance)) {
    copy<u32>(piece.to, piece.from, piece.size);
  } else {
    copy<u8>(piece.to, piece.from, piece.size);
  }
}
