// A channel is one thread block's conversation with the same block of every peer. This file says where its words,
// headers and scratch lie. The planning crate's schedule.rs explains rounds and halves.
//
// The block's last warp is its control warp: it alone sends and receives headers, one thread for each peer.
#pragma once
#include "comm/calls.cuh"
#include "comm/work.cuh"

namespace tutti {

constexpr int CONTROL_WARP = THREADS - WARP_THREADS;

// The packets of a header. Rounds after a call's first send only COUNT, as their flag. QUIT is sent on failure.
// SCALAR is for premultiplied sums.
enum Field { COUNT, KIND, KEY, INPUT, OUTPUT, QUIT, SCALAR };
constexpr u32 HEADER_BYTES = 128;
constexpr u32 CHANNEL_WORD_STRIDE = 32;

enum class Mode : u32 { HeaderExchange, Staged, Direct };

// What a channel keeps in device memory, so that a replayed graph does not reuse a round.
struct ChannelWord {
  // Set during a call. A second call that finds it set was not ordered after the first.
  u32 busy : 1;
  // Where a paused call continues.
  u32 mode : 2, step : 29;
  // The last round that this channel signalled.
  u32 round;
};

// What the threads of a block tell each other, across __syncthreads.
struct Notes {
  enum : u32 { GAVE_UP = 1, MISMATCH = 2, KEYS_DIFFER = 4 };
  u32 findings;
  // Never read.
  u32 sink;
  bool entered, is_stale;
  ChannelWord word;
};

TUTTI_INLINE Notes& notes() {
  __shared__ Notes notes;
  return notes;
}

// Outlined functions take a channel by value, which keeps the caller's in registers.
struct Channel {
  const Comm& comm;
  const Launch& call;
  u32 round;
  // These share a register, since the reduction leaves none to spare.
  u32 step : 30;
  Mode mode : 2;
  // Where the shards of an uneven plan end.
  const u64* ends;

  TUTTI_INLINE int me() const { return call.schedule.me; }
  TUTTI_INLINE Caller caller() const { return {comm, call.number, me()}; }
  TUTTI_INLINE bool has_scalar() const { return CONVERTS && call.device_op.scalar != Scalar::None; }

  TUTTI_INLINE Work& work() const {
    // For the step after an even round, and after an odd one.
    __shared__ Work work[2];
    return work[round % 2];
  }

  TUTTI_INLINE u32 half_index(u32 of_round) const { return 2 * blockIdx.x + of_round % 2; }

  // Headers and inline data lie in the receiver's memory, so that polling is local.
  TUTTI_INLINE Address header(int from, int to, u32 of_round, Field field) const {
    u32 index = half_index(of_round) * comm.ranks + from;
    return comm.scratch_of(to) + (comm.headers_at + index * HEADER_BYTES) + field * sizeof(Packet);
  }

  // QUIT has two halves and uses one. A paused call keeps each peer's scalar in the other.
  TUTTI_INLINE Address kept_scalar(int peer) const { return header(peer, me(), 1, QUIT); }

  // The packet for the data at an offset. The ranks' packets take turns in pieces of a fixed size, so that a thread
  // polls for all from one address.
  static constexpr u32 INBOX_PIECE = 256;
  TUTTI_INLINE Address inbox(int from, int to, u32 of_round, u32 at) const {
    u32 within = (2 * at / INBOX_PIECE * comm.ranks + from) * INBOX_PIECE + 2 * at % INBOX_PIECE;
    return comm.scratch_of(to) + (comm.inline_at + half_index(of_round) * comm.ranks * comm.inline_bytes + within);
  }

  TUTTI_INLINE Address staging(int rank, u32 of_round) const {
    return comm.scratch_of(rank) + comm.staging_at + half_index(of_round) * comm.half;
  }

  TUTTI_INLINE u64& word() const {
    return global<u64>(comm.scratch_of(me()) + comm.channels_at + blockIdx.x * CHANNEL_WORD_STRIDE);
  }

  TUTTI_INLINE bool has_signalled(int peer, u32 of_round) const {
    return peek(header(peer, me(), of_round, COUNT)).is_of(of_round);
  }

  TUTTI_INLINE void note(u32 finding) const { atomicOr(&notes().findings, finding); }

  // Runs `body(peer)` for every peer, on the control warp.
  template <class Body>
  TUTTI_INLINE void for_each_peer(Body body) const {
    if (threadIdx.x < CONTROL_WARP) return;
#pragma unroll 1
    for (int peer = threadIdx.x - CONTROL_WARP; peer < comm.ranks; peer += WARP_THREADS) {
      if (peer != me()) body(peer);
      if (MAX_RANKS <= WARP_THREADS) break;
    }
  }
};

}  // namespace tutti
