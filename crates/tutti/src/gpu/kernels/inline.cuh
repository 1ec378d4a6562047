// The inline protocol. It follows the planning crate's schedule.rs, which the simulator checks.
#pragma once
#include "rounds.cuh"

namespace tutti {

// Up to eight bytes at any alignment.
TUTTI_INLINE u64 load_payload(Address at, u32 bytes) {
  if (bytes >= 8 && at % 8 == 0) return global<u64>(at);
  Vector v = load_ragged(at, min(bytes, 8u));
  return u64(v.word[1]) << 32 | v.word[0];
}

TUTTI_INLINE void store_payload(Address at, u64 data, u32 bytes) {
  if (bytes >= 8 && at % 8 == 0) global<u64>(at) = data;
  else store_ragged(at, {u32(data), u32(data >> 32)}, min(bytes, 8u));
}

// Each thread but the herald's sends its eight bytes to every peer, and combines the eight from each. The
// packets carry their own flags, so nothing is fenced, and the headers travel beside them.
TUTTI_INLINE void run_inline(Lane& lane) {
  const Launch& call = lane.call;
  const Plan& plan = call.schedule.plan;
  constexpr u32 ROW = HERALD * 8;
  int me = lane.me();
  Span own = call.schedule.chunk_of(plan.gives.of(me), blockIdx.x, 0);
  Span taken = call.schedule.chunk_of(plan.takes.of(me), blockIdx.x, 0);
  u32 mine = threadIdx.x * 8, bytes = threadIdx.x < HERALD ? own.len : 0;
  auto load_own = [&](u32 at) { return load_payload(call.input + own.start + at, bytes - at); };

  wait_for_stream();
  // The first rows are loaded while the lane is entered.
  constexpr int AHEAD = 5;
  u64 ahead[AHEAD];
  bool is_whole = (call.input + own.start | bytes) % 8 == 0;
#pragma unroll
  for (int row = 0; row < AHEAD; ++row)
    ahead[row] = is_whole && mine + row * ROW < bytes ? global<u64>(call.input + own.start + mine + row * ROW) : 0;
  if (!enter(lane)) return;
  if (!call.resumes) {
    greet(lane, false);
#pragma unroll 1
    for (u32 at = mine; at < bytes; at += ROW) {
      Packet packet = Packet::of(is_whole && at < AHEAD * ROW ? ahead[0] : load_own(at), lane.round);
#pragma unroll
      for (int row = 1; row < AHEAD; ++row) ahead[row - 1] = ahead[row];
#pragma unroll BATCH
      for (int owner = 0; owner < MAX_RANKS; ++owner)
        if (owner >= plan.gives_to.end) break;
        else if (owner >= plan.gives_to.first && owner != me) send(lane.inbox(me, owner, lane.round) + 2 * at, packet);
    }
    if (call.parks) return leave(lane, true);
  }

  hear_greetings(lane, false);
  __syncwarp();
  if (threadIdx.x == HERALD) admit_next_kernel();
  bool heard = true;
  Vector waiting[MANY_BATCHES ? 4 : 1][4];
#pragma unroll 1
  for (u32 at = mine; at < bytes && heard; at += ROW) {
    u64 own_data = load_own(at);
    Climb climb = {0, plan.sources.count(), waiting};
#pragma unroll 1
    for (;; climb.first += BATCH) {
      Packet packets[BATCH];
      heard = wait_until(lane.comm, call, [&] {
        int missing = NOBODY;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          int rank = plan.sources.first + climb.first + i;
          if (rank == me || rank >= plan.sources.end) packets[i] = Packet::of(rank == me ? own_data : call.arithmetic.identity, lane.round);
          else packets[i] = peek(lane.inbox(rank, me, lane.round) + 2 * at);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) missing = packets[i].is_of(lane.round) ? missing : plan.sources.first + climb.first + i;
        return missing;
      });
      if (!heard) break;
      u64 batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = packets[i].data();
      u64 result = reduce(batch, climb, call.arithmetic);
      if (!climb.is_last()) continue;
      store_payload(call.output + taken.start + at, result, bytes - at);
      break;
    }
  }
  if (!heard) lane.note(Notes::GAVE_UP);
  if (agree(lane)) leave(lane, false);
}

}  // namespace tutti
