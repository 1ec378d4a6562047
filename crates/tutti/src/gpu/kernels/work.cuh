// What a block does between two rounds, as a table in shared memory: some copies, and a move.
#pragma once
#include "move.cuh"
#include "plan.cuh"

namespace tutti {

struct Work {
  // The number of copies, and of the tiles in the longest.
  u32 copies, tiles;
  Copy copy[2 * MAX_RANKS];
  Move move;
};

TUTTI_INLINE u32 tiles_in(u64 bytes) { return (bytes + COPY_TILE<Warp> - 1) / COPY_TILE<Warp>; }

// Sizes the work of making a plan's move on the ranks' own buffers. A move that concatenates is a copy for each source.
TUTTI_INLINE void measure(Work& work, const Plan& plan, int owner) {
  u64 bytes = plan.own_span(owner).len;
  work.copies = plan.concatenates ? plan.sources.count() : 0;
  work.tiles = tiles_in(bytes);
  work.move.sources = plan.sources.count();
  work.move.destinations = plan.destinations.count();
  work.move.bytes = plan.concatenates ? 0 : bytes;
}

// Enters a rank in that work: what it gives to the move, and what it takes. `output` is that of the move's owner.
TUTTI_INLINE void lend(Work& work, const Plan& plan, int rank, Address given, Address taken, Address output, Reuse reuse) {
  int index = rank - plan.sources.first;
  if (plan.concatenates) {
    Span place = plan.takes.of(rank);
    if (plan.sources.has(rank)) work.copy[index] = {{given, reuse}, {output + place.start, reuse}, place.len};
    return;
  }
  if (plan.sources.has(rank)) work.move.source[index] = {given, reuse};
  if (plan.destinations.has(rank)) work.move.destination[rank - plan.destinations.first] = {taken, reuse};
}

// Does this block's share, as number `part` of `parts` that have the same table. Warps take copies a tile at a time.
TUTTI_INLINE void perform(const Work& work, Arithmetic how, u32 part, u32 parts) {
  constexpr u32 WARPS = THREADS / WARP_THREADS;
#pragma unroll 1
  for (u32 job = part * WARPS + threadIdx.x / WARP_THREADS; job < work.copies * work.tiles; job += parts * WARPS)
    copy_tile<Warp>(work.copy[job % work.copies], u64(job / work.copies) * COPY_TILE<Warp>);
  if (work.move.bytes) fold<Block>(work.move, how, part, parts);
}

}  // namespace tutti
