// A program may put new memory behind the addresses of a graph's buffers, and nothing tells the peers that have mapped
// the old. So ahead of each such call, this compares the buffers with the rank's own alias of the old memory.
//
// An output is the call's to write, so a byte of each granule is changed and put back, which tells for certain. An
// input can only be read, so it is compared at places spread evenly over it, with at least one in each granule.
#include "prims/status.cuh"
#include "prims/tree.cuh"

using namespace tutti;

constexpr u64 GRANULE = 2 << 20, LEAST_SAMPLES = 1024;

struct AliasCheck {
  Address start;
  u64 bytes, shift;
  bool is_output;

  TUTTI_INLINE bool follows_a_change(Address at) const {
    volatile u8 &own = global<u8>(at), &alias = global<u8>(at + shift);
    const u8 old = own, old_alias = alias;
    own = ~old;
    alias_fence();
    const u8 changed = alias;
    alias_fence();
    own = old;
    return old_alias == old && changed == u8(~old);
  }

  TUTTI_INLINE bool has_the_same_data(Address at) const {
    u8 differences = 0;
#pragma unroll
    for (int byte = 0; byte < 8; ++byte) {
      Address place = min(at + byte, start + bytes - 1);
      differences |= global<volatile u8>(place) ^ global<volatile u8>(place + shift);
    }
    return !differences;
  }

  // Each thread does a part.
  TUTTI_INLINE bool holds() const {
    u64 step = GRANULE;
    while (!is_output && step > 8 && step * LEAST_SAMPLES > bytes) step /= 2;
    bool holds = true;
    for (Address at = (start / step + threadIdx.x) * step; at < start + bytes; at += THREADS * step)
      holds &= is_output ? follows_a_change(max(at, start)) : has_the_same_data(max(at, start));
    return holds;
  }
};

// A block for each check.
extern "C" __global__ void __launch_bounds__(THREADS)
    tutti_kernel(const Address scratch, const __grid_constant__ Array<AliasCheck, ALIAS_CHECKS> checks) {
  wait_for_stream();
  admit_next_kernel();
  if (!checks.at[blockIdx.x].holds()) global<volatile ScratchHead>(scratch).has_stale_mapping = 1;
}

#include "abi.cuh"
