// The three protocols. They follow the steps of the planning crate's schedule.rs, which the simulator checks.
//
// A launch that `parks` ends after its next signal, and the following launch `resumes` at the wait for it.
#pragma once
#include "lane.cuh"

namespace tutti {

// Up to eight bytes at any alignment.
TUTTI_INLINE u64 load_payload(Address at, u32 bytes) {
  if (bytes >= 8 && at % 8 == 0) return *reinterpret_cast<const u64*>(at);
  Vector v = load_ragged(at, min(bytes, 8u));
  return u64(v.word[1]) << 32 | v.word[0];
}

TUTTI_INLINE void store_payload(Address at, u64 data, u32 bytes) {
  if (bytes >= 8 && at % 8 == 0) *reinterpret_cast<u64*>(at) = data;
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

  // This load is in flight while the lane is entered.
  u64 early = mine < bytes ? load_own(mine) : 0;
  if (!lane.enter()) return;
  if (!call.resumes) {
    lane.signal(false);
#pragma unroll 1
    for (u32 at = mine; at < bytes; at += ROW) {
      Packet packet = Packet::of(at == mine ? early : load_own(at), lane.round);
#pragma unroll BATCH
      for (int owner = 0; owner < MAX_RANKS; ++owner)
        if (owner >= plan.gives_to.end) break;
        else if (owner >= plan.gives_to.first && owner != me) send(lane.inbox(me, owner, lane.round) + 2 * at, packet);
    }
    if (call.parks) return lane.leave(true);
  }

  lane.listen();
  if (threadIdx.x >= HERALD) admit_next_kernel();
  bool heard = true;
  Vector waiting[MANY_BATCHES ? 4 : 1][4];
#pragma unroll 1
  for (u32 at = mine; at < bytes && heard; at += ROW) {
    u64 own_data = at == mine ? early : load_own(at);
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
  if (lane.agree()) lane.leave(false);
}

// One step of the pipeline: collect the results of an earlier chunk and push a later one. It leaves the move of
// the chunk between them in the lane's notes, and returns that move's length.
TUTTI_INLINE u64 staged_step(const Lane& lane) {
  const Launch& call = lane.call;
  const Schedule& schedule = call.schedule;
  const Plan& plan = schedule.plan;
  int me = lane.me();
  u32 last = lane.round, next = lane.round + 1, fold_step = plan.reads_peers;
  auto chunk = [&](const Spans& spans, int owner, u32 turn) { return schedule.chunk_of(spans.of(owner), blockIdx.x, turn); };
  auto slot = [&](int host, int from, u32 round) { return Cursor{lane.staging(host, round) + from * schedule.chunk, Reuse::Soon}; };
  // What a rank shows to all lies in its own scratch. With a single peer, it may as well be pushed to that peer's.
  auto shown = [&](int by, u32 round) {
    int host = lane.comm.ranks == 2 ? 1 - by : by;
    return slot(host, plan.gives_alike ? 0 : host, round);
  };
  auto gift = [&](int from, int to, u32 round) { return plan.gives_alike ? shown(from, round) : slot(to, from, round); };

  Span own = lane.step < fold_step ? Span{} : chunk(plan.gives, me, lane.step - fold_step);
  if (threadIdx.x < plan.sources.count()) {
    int rank = plan.sources.first + threadIdx.x;
    lane.notes.move.source[threadIdx.x] = rank == me ? Cursor{call.input + own.start, call.reuse} : gift(rank, me, last);
  } else if (threadIdx.x == HERALD) {
    lane.notes.move.destination[0] = {call.output + chunk(plan.takes, me, lane.step - fold_step).start, call.reuse};
    lane.notes.move.destination[1] = shown(me, next);
  }
  __syncthreads();

  // Warps share out the copies, a tile at a time, starting from the next rank so that links are evenly loaded.
  u32 tiles = (schedule.chunk + COPY_TILE<Warp> - 1) / COPY_TILE<Warp>, peers = lane.comm.ranks - 1;
  u32 pushes = lane.step + plan.writes_peers < schedule.rounds && plan.reads_peers ? (plan.gives_alike ? 1 : peers) : 0;
  u32 collects = lane.step > fold_step && plan.writes_peers ? peers : 0;
#pragma unroll 1
  for (u32 job = threadIdx.x / WARP_THREADS; job < (pushes + collects) * tiles; job += THREADS / WARP_THREADS) {
    u32 copy = job / tiles, offset = job % tiles * COPY_TILE<Warp>;
    bool push = copy < pushes;
    int peer = me + 1 + (push ? copy : copy - pushes);
    if (peer >= lane.comm.ranks) peer -= lane.comm.ranks;
    Span span = push ? chunk(plan.gives, peer, lane.step) : chunk(plan.takes, peer, lane.step - fold_step - 1);
    span = span.part(offset, COPY_TILE<Warp>);
    Cursor staged = push ? gift(me, peer, next) : shown(peer, last);
    staged.at += offset;
    // In one shot the fold reads this input again at the next step.
    if (push) copy_tile<Warp>({call.input + span.start, plan.gives_alike ? Reuse::Soon : call.reuse}, staged, span.len);
    else copy_tile<Warp>(staged, {call.output + span.start, call.reuse}, span.len);
  }

  return own.len;
}

// The staged and direct protocols, which begin alike: only the headers tell whether all ranks offer their buffers.
TUTTI_INLINE void run_in_steps(Lane& lane) {
  const Launch& call = lane.call;
  const Plan& direct = call.schedule.direct;
  int me = lane.me();
  if (threadIdx.x == 0 && call.offer)
    lend(lane.notes.move, direct, me, call.input + direct.gives.of(me).start, call.output + direct.takes.of(me).start);
  if (!lane.enter()) return;
#pragma unroll 1
  for (bool opening = !call.resumes;; opening = false) {
    if (!opening) {
      lane.listen();
      if (!lane.agree()) return;
      if (lane.mode == Mode::Direct) break;
      if (lane.mode == Mode::Greeting) {
        // Every peer's block is resident by now, so the next kernel cannot take its place.
        admit_next_kernel();
        bool offers_differ = lane.notes.findings & Notes::OFFERS_DIFFER;
        lane.mode = call.offer && !offers_differ ? Mode::Direct : Mode::Staged;
        // The ranks that offered have sent no data yet, so all start again.
        if (offers_differ) lane.step = 0;
        if (offers_differ && blockIdx.x == 0 && threadIdx.x == 0) lane.comm.desk(me).fell_back = call.number;
      }
    }
    // A rank that offers nothing knows that the call will be staged, and sends data with its header.
    bool works = !(opening && call.offer);
    if (works) {
      bool is_direct = lane.mode == Mode::Direct;
      u64 bytes = is_direct ? direct.gives.of(me).len : staged_step(lane);
      int sources = (is_direct ? direct : call.schedule.plan).sources.count();
      int destinations = is_direct ? direct.destinations.count() : 1 + call.schedule.plan.writes_peers;
      u32 part = is_direct ? blockIdx.x : 0, parts = is_direct ? call.schedule.lanes : 1;
      if (bytes) fold<Block>(lane.notes.move, sources, destinations, bytes, call.arithmetic, part, parts);
    }
    if (lane.mode == Mode::Staged && lane.step == call.schedule.rounds) {
      __syncthreads();
      break;
    }
    lane.signal(works);
    ++lane.step;
    if (call.parks) return lane.leave(true);
  }
  lane.leave(false);
}

TUTTI_INLINE void run(const Comm& comm, const Launch& call) {
  __shared__ Notes notes;
  Lane lane{comm, call, notes};
  wait_for_stream();
  if (call.schedule.protocol == Protocol::Inline) run_inline(lane);
  else run_in_steps(lane);
}

}  // namespace tutti
