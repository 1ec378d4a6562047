// A lane is one thread block's conversation with the same block of every peer: its rounds, headers and scratch.
// The planning crate's schedule.rs explains rounds and halves.
//
// The block's last warp is its herald: it alone sends and receives headers, one thread for each peer.
#pragma once
#include "move.cuh"
#include "wait.cuh"

namespace tutti {

constexpr int HERALD = THREADS - WARP_THREADS;

// The packets of a header. Rounds after a call's first send only COUNT, as their flag. QUIT is sent on failure.
enum Field { COUNT, KIND, OFFER, GIVES, TAKES, QUIT };
constexpr u32 HEADER_BYTES = 128;
constexpr u32 LANE_WORD_STRIDE = 32;

enum class Mode : u32 { Greeting, Staged, Direct };

// What a lane keeps in device memory, so that a replayed graph does not reuse a round.
struct LaneWord {
  // Set during a call. A second call that finds it set was not ordered after the first.
  u32 busy : 1;
  // Where a parked call resumes.
  u32 mode : 2, step : 29;
  // The last round that this lane signalled.
  u32 round;
};

// What the threads of a block tell each other, across __syncthreads.
struct Notes {
  enum : u32 { GAVE_UP = 1, MISMATCH = 2, OFFERS_DIFFER = 4 };
  u32 findings;
  LaneWord word;
  // The move to make next.
  Move move;
};

// Enters a rank's own buffers among the ends of a move, if the move has that rank.
TUTTI_INLINE void lend(Move& move, const Plan& plan, int rank, Address given, Address taken) {
  if (plan.sources.has(rank)) move.source[rank - plan.sources.first] = {given, Reuse::Soon};
  if (plan.destinations.has(rank)) move.destination[rank - plan.destinations.first] = {taken, Reuse::Soon};
}

struct Lane {
  const Comm& comm;
  const Launch& call;
  Notes& notes;
  u32 round, step;
  Mode mode;

  TUTTI_INLINE int me() const { return call.schedule.me; }
  TUTTI_INLINE u32 half_index(u32 of_round) const { return 2 * blockIdx.x + of_round % 2; }

  // Headers and inline data lie in the receiver's memory, so that polling is local.
  TUTTI_INLINE Address header(int from, int to, u32 of_round, Field field) const {
    u32 index = half_index(of_round) * comm.ranks + from;
    return comm.scratch_of(to) + (comm.headers_at + index * HEADER_BYTES + field * u32(sizeof(Packet)));
  }

  TUTTI_INLINE Address inbox(int from, int to, u32 of_round) const {
    return comm.scratch_of(to) + (comm.inline_at + (half_index(of_round) * comm.ranks + from) * comm.inline_bytes);
  }

  TUTTI_INLINE Address staging(int rank, u32 of_round) const {
    return comm.scratch_of(rank) + comm.staging_at + half_index(of_round) * comm.half;
  }

  TUTTI_INLINE u64* word() const {
    return reinterpret_cast<u64*>(comm.scratch_of(me()) + comm.lanes_at + blockIdx.x * LANE_WORD_STRIDE);
  }

  // Runs `body(peer)` for every peer, on the herald.
  template <class Body>
  TUTTI_INLINE void for_each_peer(Body body) const {
    if (threadIdx.x < HERALD) return;
#pragma unroll 1
    for (int peer = threadIdx.x - HERALD; peer < comm.ranks; peer += WARP_THREADS) {
      if (peer != me()) body(peer);
      if (MAX_RANKS <= WARP_THREADS) break;
    }
  }

  // Takes the lane for this call, or takes it up again. Returns false if there is nothing to do.
  TUTTI_INLINE bool enter() {
    if (threadIdx.x == HERALD) {
      Condition condition = comm.head(me()).condition;
      LaneWord found = bit_cast<LaneWord>(atomicOr(word(), call.resumes ? 0ull : 1ull));
      bool refused = condition != Condition::Working || found.busy != call.resumes;
      if (refused) refuse(condition);
      notes.word = found;
      notes.findings = refused ? Notes::GAVE_UP : 0;
    }
    __syncthreads();
    round = notes.word.round;
    step = notes.word.step;
    mode = Mode(notes.word.mode);
    if (call.resumes && blockIdx.x == 0 && threadIdx.x == HERALD) end_wait(comm, call);
    bool entered = notes.word.busy == call.resumes && !(notes.findings & Notes::GAVE_UP);
    // The herald must not note new findings before all have read these.
    return __syncthreads_and(entered);
  }

  TUTTI_INLINE void refuse(Condition condition) const {
    // A call that went direct is over before its last launches, which find the lane idle.
    if (condition == Condition::Working && call.resumes) return;
    if (condition != Condition::Failed)
      report(comm, call, condition == Condition::Closed ? FaultKind::Closed : FaultKind::Overlap, [](volatile Fault&) {});
    comm.desk(me()).doorbell = 1;
  }

  // Ends this launch, leaving the lane idle or parked.
  TUTTI_INLINE void leave(bool parked) const {
    if (threadIdx.x != HERALD) return;
    LaneWord left = {parked, parked ? u32(mode) : 0, parked ? step : 0, round};
    *reinterpret_cast<volatile u64*>(word()) = bit_cast<u64>(left);
  }

  // Signals the next round to every peer. With `publishes`, the signal follows all that this block has done.
  TUTTI_INLINE void signal(bool publishes) {
    if (round % 0x80000000 / 2 == 0x7ffffffc / 2) refresh_flags();
    ++round;
    if (publishes) __syncthreads();
    if (comm.takes_turns && blockIdx.x == 0 && threadIdx.x >= HERALD) silence_doorbell();
    for_each_peer([&](int peer) {
      if (publishes) fence(comm.reach);
      auto put = [&](Field field, u64 data) { send(header(me(), peer, round, field), Packet::of(data, round)); };
      put(COUNT, call.signature.word[0]);
      if (mode != Mode::Greeting) return;
      put(KIND, call.signature.word[1]);
      put(OFFER, call.offer);
      if (!call.offer) return;
      put(GIVES, call.input - call.input_base + call.schedule.direct.gives.of(peer).start);
      put(TAKES, call.output - call.output_base + call.schedule.direct.takes.of(peer).start);
    });
    if (comm.takes_turns && blockIdx.x == 0 && threadIdx.x >= HERALD) ring_if_last();
  }

  // The herald waits for every peer's signal and notes what it finds. Other threads pass straight through.
  TUTTI_INLINE void listen() const {
    if (mode == Mode::Greeting && call.offer == POINTER_OFFER && threadIdx.x >= HERALD) {
      // Either this sees a failing peer's revocation, or that peer sees our header and waits for us: see `fail`.
      total_fence(comm.reach);
      if (comm.head(me()).condition != Condition::Working) note(Notes::GAVE_UP);
    }
    for_each_peer([&](int peer) {
      Packet field[TAKES + 1];
      auto has = [&](Field name) { return (field[name] = peek(header(peer, me(), round, name))).is_of(round); };
      bool heard = wait_until(comm, call, [&] {
        if (mode != Mode::Greeting) return has(COUNT) ? NOBODY : peer;
        bool signed_call = has(COUNT) & has(KIND) & has(OFFER);
        bool addressed = !call.offer || has(GIVES) & has(TAKES);
        return signed_call && (addressed || !field[OFFER].data()) ? NOBODY : peer;
      });
      if (call.schedule.protocol != Protocol::Inline) acquire(comm.reach);
      if (!heard) return note(Notes::GAVE_UP);
      if (mode != Mode::Greeting) return;
      if (field[COUNT].data() != call.signature.word[0] || field[KIND].data() != call.signature.word[1]) note(Notes::MISMATCH);
      if (field[OFFER].data() != call.offer) note(Notes::OFFERS_DIFFER);
      if (!call.offer) return;
      lend(notes.move, call.schedule.direct, peer, call.input_base + field[GIVES].data(), call.output_base + field[TAKES].data());
    });
  }

  TUTTI_INLINE void note(u32 finding) const { atomicOr(&notes.findings, finding); }

  // Ends the round for the whole block. Returns false, after failing the call, if any thread found cause.
  TUTTI_INLINE bool agree() const {
    __syncthreads();
    u32 trouble = notes.findings & (Notes::GAVE_UP | Notes::MISMATCH);
    if (trouble && threadIdx.x == HERALD) fail(trouble == Notes::MISMATCH);
    return !trouble;
  }

  // Reports a mismatch, stops all ranks, and ends the lease on this rank's buffers.
  TUTTI_INLINE void fail(bool mismatch) const {
    if (mismatch)
      report(comm, call, FaultKind::Mismatch, [&](volatile Fault& fault) {
#pragma unroll 1
        for (int rank = 0; rank < comm.ranks; ++rank)
          for (Field field : {COUNT, KIND})
            fault.signatures[rank].word[field] =
                rank == me() ? call.signature.word[field] : peek(header(rank, me(), round, field)).data();
      });
    // Another block may be writing the report, which must reach the host before any rank's call completes.
    u64 deadline = nanoseconds() + 2000000000;
    auto in_time = [&] { return nanoseconds() < deadline; };
    while (!comm.host_alarm().gpu_fault && comm.host_alarm().stop_from == ~0ull && in_time()) {}
    stop_all_ranks(comm);
    comm.desk(me()).doorbell = 1;
#pragma unroll 1
    for (int peer = 0; peer < comm.ranks; ++peer) send(header(me(), peer, 0, QUIT), Packet::of(1, 0));
    if (call.offer != POINTER_OFFER || mode == Mode::Staged) return;
    // A peer whose header has come may be inside our buffers, until it signals again or quits.
    u32 greeting = mode == Mode::Greeting ? round : round - 1;
#pragma unroll 1
    for (int peer = 0; peer < comm.ranks; ++peer) {
      auto signalled = [&](u32 of_round) { return peek(header(peer, me(), of_round, COUNT)).is_of(of_round); };
      while (signalled(greeting) && !signalled(greeting + 1) && !peek(header(peer, me(), 0, QUIT)).data() && in_time()) {}
    }
  }

  // Flags have 32 bits. Twice in each cycle, every flag in the half that was just read is made recent, so that
  // none grows old enough to pass for new. Peers write there again only after our next signal.
  TUTTI_INLINE void refresh_flags() const {
    auto refresh = [&](Address start, u32 bytes) {
#pragma unroll 1
      for (u32 at = threadIdx.x * sizeof(Packet); at < bytes; at += THREADS * sizeof(Packet)) send(start + at, Packet::of(0, round));
    };
    __syncthreads();
    refresh(header(0, me(), round, COUNT), comm.ranks * HEADER_BYTES);
    if (blockIdx.x < comm.inline_lanes) refresh(inbox(0, me(), round), comm.ranks * comm.inline_bytes);
    fence(comm.reach);
    __syncthreads();
  }

  // Processes that take turns wait in their streams, each for its doorbell. A doorbell is only a hint: the next
  // launch still waits for the real signals, so an extra ring is harmless. None is lost, since a rank silences
  // its own before it signals, and whoever signals last rings them all.
  TUTTI_INLINE void silence_doorbell() const {
    if (threadIdx.x == HERALD) comm.desk(me()).doorbell = 0;
    __syncwarp();
    fence(Reach::System);
  }

  TUTTI_INLINE void ring_if_last() const {
    __syncwarp();
    total_fence(Reach::System);
    int late = NOBODY;
    for_each_peer([&](int peer) { late = peek(header(peer, me(), round, COUNT)).is_of(round) ? late : peer; });
    late = __reduce_max_sync(~0u, late);
    if (late != NOBODY) {
      if (call.parks && threadIdx.x == HERALD) post_wait(comm, call, late);
      return;
    }
    fence(Reach::System);
    for (int rank = threadIdx.x - HERALD; rank < comm.ranks; rank += WARP_THREADS) comm.desk(rank).doorbell = 1;
  }
};

}  // namespace tutti
