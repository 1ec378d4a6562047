// Proves that peer access works, on a window that nothing uses yet. It waits for nothing.
//
// A part opens with a verdict, and then has a packet from each rank. The first launch writes those. Once all ranks have
// made it, the second checks its own part's, and reads back what each peer has written to itself.
#include "prims/access.cuh"
#include "prims/packet.cuh"

using namespace tutti;

struct Probe {
  Address start;
  u64 stride, nonce;
  u16 me, ranks;
  u32 reads;

  TUTTI_INLINE Address slot(int from, int to) const { return part_of(start, stride, to) + (1 + from) * sizeof(Packet); }
  TUTTI_INLINE Packet token(int from, int to) const { return {nonce + from, ~nonce + to}; }
  TUTTI_INLINE bool has_come(int from, int to) const {
    Packet found = peek(slot(from, to));
    return found.low == token(from, to).low && found.high == token(from, to).high;
  }
};

// The verdict is 0, or one more than a peer that data is lost to or from.
extern "C" __global__ void tutti_kernel(const Probe probe) {
  wait_for_stream();
  if (threadIdx.x) return;
  u64 verdict = 0;
  for (int peer = 0; peer < probe.ranks; ++peer)
    if (!probe.reads) send(probe.slot(probe.me, peer), probe.token(probe.me, peer));
    else if (!probe.has_come(peer, probe.me) || !probe.has_come(peer, peer)) verdict = 1 + peer;
  global<u64>(part_of(probe.start, probe.stride, probe.me)) = verdict;
}

#include "abi.cuh"
