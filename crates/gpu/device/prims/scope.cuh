// The threads that make a call together. All of them call, with the same arguments.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

// `USUAL_SIZE` stands for the size wherever PEs must choose alike, since their blocks may differ. `all` and `share`
// synchronise too, and a `share` must be followed by a synchronisation before the next.
struct Thread {
  static constexpr u32 USUAL_SIZE = 1;
  TUTTI_INLINE static u32 rank() { return 0; }
  TUTTI_INLINE static u32 size() { return 1; }
  TUTTI_INLINE static void sync() {}
  TUTTI_INLINE static bool all(bool own) { return own; }
  TUTTI_INLINE static u64 share(u64 of_first) { return of_first; }
};

struct Block {
  static constexpr u32 USUAL_SIZE = 256;
  TUTTI_INLINE static u32 rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
  TUTTI_INLINE static u32 size() { return blockDim.x * blockDim.y * blockDim.z; }
  TUTTI_INLINE static void sync() { __syncthreads(); }
  TUTTI_INLINE static bool all(bool own) { return __syncthreads_and(own); }
  TUTTI_INLINE static u64 share(u64 of_first) {
    __shared__ u64 shared;
    if (rank() == 0) shared = of_first;
    sync();
    return shared;
  }
};

// A block's last warp may be short.
struct Warp {
  static constexpr u32 USUAL_SIZE = WARP_THREADS;
  TUTTI_INLINE static u32 rank() { return Block::rank() % WARP_THREADS; }
  TUTTI_INLINE static u32 size() { return min(u32(WARP_THREADS), Block::size() - (Block::rank() - rank())); }
  TUTTI_INLINE static void sync() { warp_sync(); }
  TUTTI_INLINE static bool all(bool own) { return sync(), warp_all(own); }
  TUTTI_INLINE static u64 share(u64 of_first) { return sync(), warp_first(of_first); }
};

// A warp of a block that has one dimension and only whole warps, as Tutti's own do. Its size is a constant.
struct FullWarp : Warp {
  TUTTI_INLINE static u32 rank() { return threadIdx.x % WARP_THREADS; }
  TUTTI_INLINE static constexpr u32 size() { return WARP_THREADS; }
};

template <u32 SIZE>
struct FullBlock : Block {
  TUTTI_INLINE static u32 rank() { return threadIdx.x; }
  TUTTI_INLINE static constexpr u32 size() { return SIZE; }
};

}  // namespace tutti
