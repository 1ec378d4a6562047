// The one bounded wait, and how a kernel tells the host that it gave up. No kernel traps.
#pragma once
#include "arguments.cuh"

namespace tutti {

constexpr int NOBODY = -1;

// Stops every rank's kernels: those that wait, and those that start later.
TUTTI_INLINE void stop_all_ranks(const Comm& comm) {
  for (int rank = 0; rank < comm.ranks; ++rank) comm.head(rank).condition = Condition::Failed;
  total_fence(Reach::System);
}

// Hands the host a fault, before any kernel can stop because of it. `fill` adds the details.
template <class Fill>
TUTTI_INLINE void report(const Comm& comm, const Launch& call, FaultKind kind, Fill fill) {
  int me = call.schedule.me;
  if (atomicExch(const_cast<u32*>(&comm.head(me).reported), 1)) return;
  volatile Fault& fault = comm.desk(me).fault;
  fault.kind = kind;
  fault.call = call.number;
  fill(fault);
  fence(Reach::System);
  comm.host_alarm().gpu_fault = me + 1;
  fence(Reach::System);
  stop_all_ranks(comm);
}

// Tells the monitor whom this rank waits for. The monitor keeps the clock.
TUTTI_INLINE void post_wait(const Comm& comm, const Launch& call, int peer) {
  volatile WaitPost& post = comm.desk(call.schedule.me).wait;
  post.call = call.number;
  post.peer = peer + 1;
}

TUTTI_INLINE void end_wait(const Comm& comm, const Launch& call) {
  volatile WaitPost& post = comm.desk(call.schedule.me).wait;
  post.peer = 0;
  post.ended = u32(nanoseconds() >> 8);
}

// Polls `missing()`, which names a peer whose data has not come, until it names NOBODY. Returns false if the
// communicator fails first. Only a long wait reads host memory, which costs a microsecond.
template <class Missing>
TUTTI_INLINE bool wait_until(const Comm& comm, const Launch& call, Missing missing) {
  constexpr u32 PATIENCE = 1024;
  int peer, gone = NOBODY;
  u32 polls = 0;
#pragma unroll 1
  while ((peer = missing()) != NOBODY) {
    if (++polls < PATIENCE) continue;
    // It had gone before the last poll, so that poll saw all that it will ever send.
    if (peer == gone) {
      report(comm, call, FaultKind::Gone, [&](volatile Fault& fault) { fault.peer = peer; });
      break;
    }
    __nanosleep(500);
    if (polls % PATIENCE) continue;
    polls = PATIENCE;
    post_wait(comm, call, peer);
    if (comm.head(call.schedule.me).condition != Condition::Working || comm.host_alarm().stop_from != ~0ull) break;
    if (comm.desk(peer).gone) gone = peer;
    fence(Reach::System);
  }
  if (polls >= PATIENCE) end_wait(comm, call);
  return peer == NOBODY;
}

}  // namespace tutti
