// How a kernel gives up, and tells the host why. No kernel traps.
#pragma once
#include "lane.cuh"

namespace tutti {

// Stops every rank's kernels: those that wait, and those that start later.
TUTTI_INLINE void stop_all_ranks(const Comm& comm) {
#pragma unroll 1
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

// Ends a launch that could not take its lane.
TUTTI_OUTLINE void refuse(const Comm& comm, const Launch& call, Condition condition) {
  // A call that went direct is over before its last launches, which find the lane idle.
  if (condition == Condition::Working && call.resumes) return;
  if (condition != Condition::Failed)
    report(comm, call, condition == Condition::Closed ? FaultKind::Closed : FaultKind::Overlap, [](volatile Fault&) {});
  comm.desk(call.schedule.me).doorbell = 1;
}

// Reports a mismatch, stops all ranks, and ends the lease on this rank's buffers. One thread calls this.
TUTTI_OUTLINE void fail(Lane lane, bool mismatch) {
  const Comm& comm = lane.comm;
  const Launch& call = lane.call;
  int me = lane.me();
  if (mismatch)
    report(comm, call, FaultKind::Mismatch, [&](volatile Fault& fault) {
#pragma unroll 1
      for (int rank = 0; rank < comm.ranks; ++rank)
        for (Field field : {COUNT, KIND})
          fault.signatures[rank].word[field] =
              rank == me ? call.signature.word[field] : peek(lane.header(rank, me, lane.round, field)).data();
    });
  if (comm.head(me).condition == Condition::Closed) report(comm, call, FaultKind::Closed, [](volatile Fault&) {});
  // Another block may be writing the report, which must reach the host before any rank's call completes.
  constexpr u64 SECOND = 1000000000;
  u64 deadline = nanoseconds() + 2 * SECOND;
  auto in_time = [&] { return nanoseconds() < deadline; };
  while (!comm.host_alarm().gpu_fault && comm.host_alarm().stop_from == ~0ull && in_time()) {}
  stop_all_ranks(comm);
  comm.desk(me).doorbell = 1;
#pragma unroll 1
  for (int peer = 0; peer < comm.ranks; ++peer) send(lane.header(me, peer, 0, QUIT), Packet::of(1, 0));
  if (call.offer != POINTER_OFFER || lane.mode == Mode::Staged) return;
  // A peer whose header has come may be inside our buffers, until it signals again or quits. It is a thread of
  // this process, so only a crash of its GPU lets the time run out.
  deadline = nanoseconds() + 60 * SECOND;
  u32 greeting = lane.mode == Mode::Greeting ? lane.round : lane.round - 1;
#pragma unroll 1
  for (int peer = 0; peer < comm.ranks; ++peer) {
    auto has_quit = [&] { return peek(lane.header(peer, me, 0, QUIT)).data() != 0; };
    while (lane.has_signalled(peer, greeting) && !lane.has_signalled(peer, greeting + 1) && !has_quit() && in_time()) {}
  }
}

}  // namespace tutti
