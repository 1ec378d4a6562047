// Tests that data which a GPU publishes as the protocols do is there when its flag is, on a window that nothing uses
// yet. One rank of each GPU runs this, all at once.
//
// A part opens with a verdict, and then has two halves for each of those ranks: a flag, and a vector for each thread
// outside the last warp. Each place is read again and again, so a cache that kept it would show.
#include "prims/access.cuh"
#include "prims/packet.cuh"

using namespace tutti;

// It mirrors the type in abi/mod.rs, which documents the fields.
struct OrderingProbe {
  Address start;
  u64 stride, nanoseconds;
  u32 me, players;
  u8 ranks[MAX_RANKS];
};

constexpr u32 ROUNDS = 16, LAST_WARP = THREADS - WARP_THREADS, HALF = THREADS * sizeof(Vector);
// A verdict is 0, or one of these plus the peer's rank.
constexpr u32 STALE = 1 << 8, SILENT = 2 << 8;

extern "C" __global__ void __launch_bounds__(THREADS) tutti_kernel(const __grid_constant__ OrderingProbe probe) {
  __shared__ u32 verdict;
  const u32 me = probe.me, place = threadIdx.x * sizeof(Vector);
  auto half = [&](u32 from, u32 to, u32 round) {
    return part_of(probe.start, probe.stride, probe.ranks[to]) + CACHE_LINE + (2 * from + round % 2) * HALF;
  };
  auto flag = [&](u32 from, u32 to, u32 round) { return half(from, to, round) + LAST_WARP * sizeof(Vector); };
  const u64 deadline = nanoseconds() + probe.nanoseconds;
  if (threadIdx.x == 0) verdict = 0;
  // A rank goes on after stale data, so that no peer takes it for silent.
  for (u32 round = 1; round <= ROUNDS; ++round) {
    for (u32 peer = 0; peer < probe.players && threadIdx.x < LAST_WARP; ++peer)
      store(half(me, peer, round) + place, {round, me, peer, ~round}, CachePolicy::Soon);
    finish_stores();
    __syncthreads();
    if (threadIdx.x == LAST_WARP) {
      release(MemoryScope::System);
      for (u32 peer = 0; peer < probe.players; ++peer) send(flag(me, peer, round), Packet::of(0, round));
      for (u32 peer = 0; peer < probe.players; ++peer)
        while (verdict < SILENT && !peek(flag(peer, me, round)).is_of(round))
          if (nanoseconds() > deadline) verdict = SILENT + probe.ranks[peer];
      acquire(MemoryScope::System);
    }
    __syncthreads();
    if (verdict >= SILENT) break;
    for (u32 peer = 0; peer < probe.players && threadIdx.x < LAST_WARP; ++peer) {
      const Vector found = load(half(peer, me, round) + place, CachePolicy::Soon);
      if (found.word[0] != round || found.word[3] != ~round) verdict = STALE + probe.ranks[peer];
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) global<u64>(part_of(probe.start, probe.stride, probe.ranks[me])) = verdict;
}

#include "abi.cuh"
