// How a kernel waits without hanging, gives up, and tells the host why. No kernel traps.
#pragma once
#include "prims/status.cuh"

namespace tutti {

// A rank in a call, as waits and faults name it. `Owner` is a communicator or a heap, and finds each rank's head and
// status block.
template <class Owner>
struct CallerIn {
  Owner comm;
  u64 number;
  int me;
};

// Stops every rank's kernels: those that wait, and those that start later.
template <class Owner>
TUTTI_INLINE void stop_all_ranks(const Owner& comm) {
#pragma unroll 1
  for (int rank = 0; rank < comm.ranks; ++rank) comm.head(rank).condition = Condition::Failed;
  total_fence(MemoryScope::System);
}

// Hands the host a fault, before any kernel can stop because of it. `fill` adds the details. After a failure anything
// may seem to be a fault, which must not hide the cause.
template <class Owner, class Fill>
TUTTI_INLINE void report(CallerIn<Owner> caller, FaultKind kind, Fill fill) {
  auto [comm, number, me] = caller;
  if (kind != FaultKind::Closed && comm.head(me).condition != Condition::Working) return;
  if (atomicExch(const_cast<u32*>(&comm.head(me).reported), 1)) return;
  volatile Fault& fault = comm.status(me).fault;
  fault.kind = kind;
  fault.call = number;
  fill(fault);
  fence(MemoryScope::System);
  comm.host_abort_flag().gpu_fault = comm.status_index(me) + 1;
  fence(MemoryScope::System);
  stop_all_ranks(comm);
}

// Fails the communicator with an error that blames this rank, and reads "rank R " and then the text. There each of up
// to two "{}" stands for the next number.
template <class Owner>
TUTTI_OUTLINE void report_error(CallerIn<Owner> caller, const char* text, long long first = 0, long long second = 0) {
  report(caller, FaultKind::Message, [&](volatile Fault& fault) {
    fault.signatures[0].word[0] = first, fault.signatures[0].word[1] = second;
    volatile char* letters = reinterpret_cast<volatile char*>(&fault.signatures[1]);
#pragma unroll 1
    for (u32 at = 0; at < sizeof(Fault::signatures) - sizeof(Signature) && (letters[at] = text[at], text[at]); ++at) {}
  });
}

constexpr u64 SECOND = 1000000000;

// Stops all ranks, once the cause has reached the host: another block may be writing the report, which must arrive
// before any rank's call completes.
template <class Owner>
TUTTI_OUTLINE void give_up(CallerIn<Owner> caller) {
  const auto& comm = caller.comm;
  if (comm.head(caller.me).condition == Condition::Closed) report(caller, FaultKind::Closed, [](volatile Fault&) {});
  u64 deadline = nanoseconds() + 2 * SECOND;
  while (!comm.host_abort_flag().gpu_fault && comm.host_abort_flag().stop_from == ~0ull && nanoseconds() < deadline) {}
  stop_all_ranks(comm);
  comm.status(caller.me).doorbell = 1;
}

constexpr int NOBODY = -1;

// Tells the monitor whom this rank waits for. The monitor keeps the clock.
TUTTI_INLINE void post_wait(volatile WaitRecord& post, u64 number, int peer) {
  post.call = number;
  post.peer = peer + 1;
}

static TUTTI_OUTLINE void end_wait(volatile WaitRecord& post) {
  post.peer = 0;
  post.ended = u32(nanoseconds() >> 8);
}

// A wait's polls so far, and a peer that had gone before the latest one.
struct WaitState {
  static constexpr u32 LONG = 1024, OVER = ~0u;
  u32 polls;
  int gone;
};

// Passes the time between the polls of a long wait. Only this reads host memory, which costs a microsecond.
template <class Owner>
TUTTI_OUTLINE WaitState begin_wait(CallerIn<Owner> caller, int peer, WaitState wait_state) {
  const auto& comm = caller.comm;
  if (peer == wait_state.gone) {
    // The latest poll saw all that it will ever send.
    report(caller, FaultKind::Gone, [&](volatile Fault& fault) { fault.peer = peer; });
    return {WaitState::OVER};
  }
  sleep_nanoseconds(500);
  if (wait_state.polls % WaitState::LONG) return wait_state;
  post_wait(comm.status(caller.me).polling, caller.number, peer);
  if (comm.head(caller.me).condition != Condition::Working || comm.host_abort_flag().stop_from != ~0ull)
    return {WaitState::OVER};
  if (comm.status(peer).gone) wait_state.gone = peer;
  fence(MemoryScope::System);
  return {WaitState::LONG, wait_state.gone};
}

// Polls `missing()`, which names a peer whose data has not come, until it names NOBODY. Returns false if the
// communicator fails first.
template <class Owner, class Missing>
TUTTI_INLINE bool wait_until(CallerIn<Owner> caller, Missing missing) {
  WaitState wait_state = {0, NOBODY};
#pragma unroll 1
  for (int peer; (peer = missing()) != NOBODY;) {
    if (++wait_state.polls < WaitState::LONG) continue;
    wait_state = begin_wait(caller, peer, wait_state);
    keep_within_loop(wait_state.polls);
    if (wait_state.polls == WaitState::OVER) return reconverge(), end_wait(caller.comm.status(caller.me).polling), false;
  }
  reconverge();
  if (wait_state.polls >= WaitState::LONG) end_wait(caller.comm.status(caller.me).polling);
  return true;
}

}  // namespace tutti
