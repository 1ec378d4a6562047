// The commonest reduce-copies, each with a loop of its own: sums and averages of f32, bf16 and f16, and copies to
// several places. They keep a multiprocessor's loads and stores busy, which the loop that knows all types cannot.
#pragma once
#include "comm/reduce_copy.cuh"

namespace tutti {

// Deals the tiles of the first `bytes` to so many warps, of which this is the one numbered `warp`.
template <int SOURCES, int LOADS, class Arithmetic, class Load, class Store>
TUTTI_INLINE void reduce_tiles(Arithmetic arithmetic, Load from, Store to, u64 bytes, u32 warp, u32 warps) {
  constexpr int ROWS = LOADS / SOURCES;
  constexpr u64 TILE = tile_bytes<FullWarp, ROWS>();
#pragma unroll 1
  for (u64 at = warp * TILE; at < bytes; at += warps * TILE)
    reduce<FullWarp, Tree<SOURCES>, ROWS, true>(arithmetic, from, to, at, min(bytes, at + TILE));
}

template <int SOURCES, class Arithmetic>
TUTTI_INLINE void reduce_tiles(Arithmetic arithmetic, const ReduceCopy& reduction, u64 bytes, u32 warp, u32 warps) {
  reduce_tiles<SOURCES, COPY_LOADS>(arithmetic, LoadAligned<ReduceCopy>{{reduction}}, StoreTo<ReduceCopy>{reduction},
                                    bytes, warp, warps);
}

// With fewer sources than the kernel has room for, a thread takes more rows.
template <class F>
TUTTI_INLINE void sum_tiles(float scale, const ReduceCopy& reduction, u64 bytes, u32 warp, u32 warps) {
  auto sum = [=](const Vector* batch, auto tree) {
    return reduce_batch<F, Combine::Sum>(batch, tree, 0, [=](WideWord<F>& sums) {
#pragma unroll
      for (float& sum : sums.at) sum = product_of(sum, scale);
    });
  };
  if (BATCH <= 2 || reduction.sources() <= 2) reduce_tiles<2>(sum, reduction, bytes, warp, warps);
  else if (BATCH <= 4 || reduction.sources() <= 4) reduce_tiles<4>(sum, reduction, bytes, warp, warps);
  else reduce_tiles<8>(sum, reduction, bytes, warp, warps);
}

// Makes a warp's share of the whole vectors, if the reduce-copy is one of these. Returns the bytes that all warps make.
TUTTI_INLINE u64 reduce_common(const ReduceCopy& reduction, const DeviceOp& how, u32 warp, u32 warps) {
  const u64 bytes = reduction.bytes / sizeof(Vector) * sizeof(Vector);
  if (!bytes || reduction.is_misaligned() || reduction.sources() > BATCH) return 0;
  if (reduction.sources() == 1 && how.format == Format::Bits) {
    reduce_tiles<1>(Unchanged{}, reduction, bytes, warp, warps);
    return bytes;
  }
  // Dividing by a power of two gives the same bits as multiplying by its inverse.
  if (how.combine != Combine::Sum || (how.divisor & (how.divisor - 1))) return 0;
  const float scale = how.divisor ? 1.0f / how.divisor : 1.0f;
  if (how.format == Format::F32) sum_tiles<F32>(scale, reduction, bytes, warp, warps);
  else if (how.format == Format::BF16) sum_tiles<BF16>(scale, reduction, bytes, warp, warps);
  else if (how.format == Format::F16) sum_tiles<F16>(scale, reduction, bytes, warp, warps);
  else return 0;
  return bytes;
}

}  // namespace tutti
