// The two ways to wait for a peer: polling in the kernel, and a doorbell that the stream waits on.
#pragma once
#include "failure.cuh"

namespace tutti {

constexpr int NOBODY = -1;

// Tells the monitor whom this rank waits for. The monitor keeps the clock.
TUTTI_INLINE void post_wait(volatile WaitPost& post, u64 number, int peer) {
  post.call = number;
  post.peer = peer + 1;
}

TUTTI_OUTLINE void end_wait(volatile WaitPost& post) {
  post.peer = 0;
  post.ended = u32(nanoseconds() >> 8);
}

// A wait's polls so far, and a peer that had gone before the latest one.
struct Vigil {
  static constexpr u32 PATIENCE = 1024, OVER = ~0u;
  u32 polls;
  int gone;
};

// Passes the time between the polls of a long wait. Only this reads host memory, which costs a microsecond.
TUTTI_OUTLINE Vigil keep_vigil(Caller caller, int peer, Vigil vigil) {
  const Comm& comm = caller.comm;
  if (peer == vigil.gone) {
    // The latest poll saw all that it will ever send.
    report(caller, FaultKind::Gone, [&](volatile Fault& fault) { fault.peer = peer; });
    return {Vigil::OVER};
  }
  __nanosleep(500);
  if (vigil.polls % Vigil::PATIENCE) return vigil;
  post_wait(comm.desk(caller.me).polling, caller.number, peer);
  if (comm.head(caller.me).condition != Condition::Working || comm.host_alarm().stop_from != ~0ull) return {Vigil::OVER};
  if (comm.desk(peer).gone) vigil.gone = peer;
  fence(Reach::System);
  return {Vigil::PATIENCE, vigil.gone};
}

// Polls `missing()`, which names a peer whose data has not come, until it names NOBODY. Returns false if the
// communicator fails first.
template <class Missing>
TUTTI_INLINE bool wait_until(Caller caller, Missing missing) {
  Vigil vigil = {0, NOBODY};
#pragma unroll 1
  for (int peer; vigil.polls != Vigil::OVER && (peer = missing()) != NOBODY;)
    if (++vigil.polls >= Vigil::PATIENCE) vigil = keep_vigil(caller, peer, vigil);
  if (vigil.polls >= Vigil::PATIENCE) end_wait(caller.comm.desk(caller.me).polling);
  return vigil.polls != Vigil::OVER;
}

// Processes that take turns wait in their streams, each for its doorbell. A doorbell is only a hint: the next
// launch still waits for the real signals, so an extra ring is harmless. None is lost, since a rank silences
// its own before it signals, and whoever signals last rings them all. The first lane's herald does both.
TUTTI_OUTLINE void silence_doorbell(Lane lane) {
  if (threadIdx.x == HERALD) lane.comm.desk(lane.me()).doorbell = 0;
  __syncwarp();
  fence(Reach::System);
}

TUTTI_OUTLINE void ring_if_last(Lane lane) {
  __syncwarp();
  total_fence(Reach::System);
  int late = NOBODY;
  lane.for_each_peer([&](int peer) { late = lane.has_signalled(peer, lane.round) ? late : peer; });
  late = __reduce_max_sync(~0u, late);
  if (late != NOBODY) {
    if (lane.call.parks && threadIdx.x == HERALD) post_wait(lane.comm.desk(lane.me()).parked, lane.call.number, late);
    return;
  }
  fence(Reach::System);
  for (int rank = threadIdx.x - HERALD; rank < lane.comm.ranks; rank += WARP_THREADS) lane.comm.desk(rank).doorbell = 1;
}

}  // namespace tutti
