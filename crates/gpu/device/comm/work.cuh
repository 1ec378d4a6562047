// What a block does between two rounds, as a table in shared memory: some copies, and a reduce-copy.
#pragma once
#include "comm/common.cuh"
#include "comm/convert.cuh"
#include "comm/custom.cuh"
#include "comm/plan.cuh"

namespace tutti {

struct Work {
  // The number of copies, and of the tiles in the longest.
  u32 copies, tiles;
  // The blocks that have this same table, and share its work.
  u32 blocks;
  Copy copy[2 * MAX_RANKS];
  ReduceCopy reduction;

  TUTTI_INLINE u32 own_part() const { return blocks == 1 ? 0 : blockIdx.x; }
};

TUTTI_INLINE u32 tiles_in(u64 bytes) { return (bytes + COPY_TILE - 1) / COPY_TILE; }

// Sizes the work of making a plan's reduce-copy on the ranks' own buffers. A reduce-copy that concatenates is a copy
// for each source.
TUTTI_INLINE void measure(Work& work, const Plan& plan, int owner, const u64* ends, u32 blocks) {
  work.blocks = blocks;
  u64 bytes = plan.own_span(owner, ends).len;
  work.copies = plan.concatenates ? plan.sources.count() : 0;
  work.tiles = tiles_in(bytes);
  work.reduction.source_count = plan.sources.count();
  work.reduction.destination_count = plan.destinations.count();
  work.reduction.bytes = plan.concatenates ? 0 : bytes;
}

// Enters a rank in that work: what it sends to the reduce-copy, and what it receives. `output` is that of the
// reduce-copy's owner.
TUTTI_INLINE void lend(Work& work, const Plan& plan, int rank, Address given, Address taken, Address output,
                       CachePolicy policy) {
  int index = rank - plan.sources.first;
  if (plan.concatenates) {
    Span place = plan.receive_span(rank);
    if (plan.sources.has(rank)) work.copy[index] = {{given, policy}, {output + place.start, policy}, place.len};
    return;
  }
  if (plan.sources.has(rank)) work.reduction.from[index] = {given, policy};
  if (plan.destinations.has(rank)) work.reduction.to[rank - plan.destinations.first] = {taken, policy};
}

// Makes this block's share of a reduce-copy from `start` on, of any type, at any alignment.
TUTTI_INLINE void reduce_any(const ReduceCopy& reduction, const DeviceOp& how, u64 start, u32 part, u32 parts) {
  constexpr int ROWS = REDUCE_LOADS / BATCH;
  LoadFrom<ReduceCopy> from = {reduction, reduction.is_misaligned()};
#if CONVERTS
  Converting converting = {from, how.widens};
  auto arithmetic = [&](const Vector* batch, RankTree tree) { return convert(how, batch, tree); };
  reduce<WholeBlock, RankTree, ROWS, false>(arithmetic, converting, converting, start, reduction.bytes, part, parts);
#else
#ifdef ELEMENT_BYTES
  if constexpr (sizeof(Vector) % sizeof(Element) != 0) return reduce_elements(reduction, part, parts);
#endif
  auto arithmetic = [&](const Vector* batch, RankTree tree) { return apply(how, batch, tree); };
  reduce<WholeBlock, RankTree, ROWS, false>(arithmetic, from, StoreTo<ReduceCopy>{reduction}, start, reduction.bytes,
                                            part, parts);
#endif
}

// Does this block's share. Warps take copies a tile at a time.
TUTTI_INLINE void perform(const Work& work, const DeviceOp& how) {
  const ReduceCopy& reduction = work.reduction;
  const u32 warp = threadIdx.x / WARP_THREADS, warps = work.blocks * WARPS;
  // Wide blocks are few, so neighbouring tiles go to different ones.
  const u32 first = WIDE ? warp * work.blocks + work.own_part() : work.own_part() * WARPS + warp;
  auto copy = [&] {
#pragma unroll 1
    for (u32 item = first; item < work.copies * work.tiles; item += warps)
      work.copy[item % work.copies].make_tile(u64(item / work.copies) * COPY_TILE);
  };
  u64 done = 0;
#if WIDE && !CONVERTS && !defined(ELEMENT_BYTES)
  // Half of the warps start with each, so that links are busy throughout a step.
#pragma unroll 1
  for (u32 turn = warp; turn < warp + 2; ++turn) {
    if (turn % 2) done = reduce_common(reduction, how, first, warps);
    else copy();
  }
#else
  copy();
#endif
  if (done < reduction.bytes) reduce_any(reduction, how, done, work.own_part(), work.blocks);
}

}  // namespace tutti
