// How a communicator's calls fail.
#pragma once
#include "comm/channel.cuh"

namespace tutti {

// Reports that a rank and its peer disagree about the size or the type of what one sends the other.
TUTTI_OUTLINE void report_unequal(Caller caller, bool sends, int peer, Signature own, Signature theirs) {
  report(caller, sends ? FaultKind::UnequalSend : FaultKind::UnequalReceive, [&](volatile Fault& fault) {
    fault.peer = peer;
    for (int field = COUNT; field <= KIND; ++field) {
      fault.signatures[0].word[field] = own.word[field];
      fault.signatures[1].word[field] = theirs.word[field];
    }
  });
}

// Ends a launch that could not take its channel.
TUTTI_OUTLINE void refuse(Caller caller, bool continues, Condition condition) {
  // A call that went direct is over before its last launches, which find the channel idle.
  if (condition == Condition::Working && continues) return;
  if (condition != Condition::Failed)
    report(caller, condition == Condition::Closed ? FaultKind::Closed : FaultKind::Overlap, [](volatile Fault&) {});
  caller.comm.status(caller.me).doorbell = 1;
}

// Waits while a peer may be inside this rank's buffers. Only a crash of its GPU lets the longer time run out. The
// shorter is for a process that has ended, whose kernel may outlive it.
template <class IsInside>
TUTTI_INLINE void end_lease(Caller caller, int peer, IsInside is_inside) {
  constexpr u64 LEASE = 60 * SECOND, AFTER_DEATH = SECOND / 4;
  if (!is_inside()) return;
  volatile WaitRecord& post = caller.comm.status(caller.me).polling;
#pragma unroll 1
  for (u64 deadline = nanoseconds() + LEASE; is_inside() && nanoseconds() < deadline; sleep_nanoseconds(10000)) {
    // The monitor looks for deaths only while somebody waits.
    post_wait(post, caller.number, peer);
    if (caller.comm.status(peer).gone) deadline = min(deadline, nanoseconds() + AFTER_DEATH);
  }
  end_wait(post);
}

// Reports a mismatch, stops all ranks, and ends the lease on this rank's buffers. One thread calls this.
TUTTI_OUTLINE void fail(Channel channel, bool mismatch) {
  const Comm& comm = channel.comm;
  const Launch& call = channel.call;
  int me = channel.me();
  if (mismatch)
    report(channel.caller(), FaultKind::Mismatch, [&](volatile Fault& fault) {
#pragma unroll 1
      for (int rank = 0; rank < comm.ranks; ++rank)
        for (Field field = COUNT; field <= KIND; field = Field(field + 1))
          fault.signatures[rank].word[field] =
              rank == me ? call.signature.word[field] : peek(channel.header(rank, me, channel.round, field)).data();
    });
  give_up(channel.caller());
#pragma unroll 1
  for (int peer = 0; peer < comm.ranks; ++peer) send(channel.header(me, peer, 0, QUIT), Packet::of(1, 0));
  if (call.key != POINTER_KEY || channel.mode == Mode::Staged) return;
  // A peer whose header has come may be inside our buffers, until it signals again or quits.
  u32 header_exchange = channel.mode == Mode::HeaderExchange ? channel.round : channel.round - 1;
#pragma unroll 1
  for (int peer = 0; peer < comm.ranks; ++peer) {
    auto has_quit = [&] { return peek(channel.header(peer, me, 0, QUIT)).data() != 0; };
    end_lease(channel.caller(), peer, [&] {
      return channel.has_signalled(peer, header_exchange) && !channel.has_signalled(peer, header_exchange + 1) &&
             !has_quit();
    });
  }
}

}  // namespace tutti
