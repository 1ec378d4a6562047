// A direct reduce-copy through a switch: one load sums all ranks' inputs, and one store writes all their outputs. Its
// owner decides that alone, since either way it uses the same bytes.
#pragma once
#include "comm/calls.cuh"
#include "comm/work.cuh"
#include "prims/multicast.cuh"

namespace tutti {

// The multicast address of a list of places, if it has the same offset in every rank's part. Otherwise 0.
TUTTI_INLINE Address in_all_parts(const Cursor* places, int count, int ranks, MulticastView view) {
  if (count != ranks) return 0;
#pragma unroll 1
  for (int rank = 1; rank < ranks; ++rank)
    if (places[rank].at != places[0].at + rank * view.stride) return 0;
  return places[0].at + view.shift;
}

// Makes this block's share of the whole vectors, if it can: sums of floats, and copies. Returns the bytes that all
// blocks make.
TUTTI_INLINE u64 reduce_in_switch(const Work& work, const DeviceOp& how, const Aliases& aliases, int ranks) {
  const ReduceCopy& reduction = work.reduction;
  const u64 bytes = reduction.bytes / sizeof(Vector) * sizeof(Vector);
  if (!bytes || reduction.is_misaligned()) return 0;
  const Address from = in_all_parts(reduction.from, reduction.sources(), ranks, aliases.multicast[0]),
                to = in_all_parts(reduction.to, reduction.destinations(), ranks, aliases.multicast[1]);
  const u32 warp = threadIdx.x / WARP_THREADS * work.blocks + work.own_part(), warps = work.blocks * WARPS;
  auto make = [&](auto load) {
    alias_fence();
    if (to) reduce_tiles<1, REDUCE_LOADS>(Unchanged{}, load, StoreToSwitch{to}, bytes, warp, warps);
    else reduce_tiles<1, REDUCE_LOADS>(Unchanged{}, load, StoreTo<ReduceCopy>{reduction}, bytes, warp, warps);
    alias_fence();
    return bytes;
  };
  if (to && reduction.sources() == 1 && how.format == Format::Bits) return make(LoadAligned<ReduceCopy>{{reduction}});
  if (!from || how.combine != Combine::Sum || how.divisor) return 0;
  if (how.format == Format::F32) return make(LoadFromSwitch<DType::F32, Op::Sum>{from});
  if (how.format == Format::BF16) return make(LoadFromSwitch<DType::BF16, Op::Sum>{from});
  if (how.format == Format::F16) return make(LoadFromSwitch<DType::F16, Op::Sum>{from});
  return 0;
}

}  // namespace tutti
