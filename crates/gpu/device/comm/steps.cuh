// The staged and direct protocols. They follow the planning crate's schedule.rs, which the simulator checks.
#pragma once
#include "comm/rounds.cuh"
#if MULTICAST
#include "comm/multicast.cuh"
#endif

namespace tutti {

// Notes the work of one step of the pipeline: collect the results of an earlier chunk, reduce the next, and push
// the one after. A thread works out what concerns one rank, as a rule while the control warp waits.
TUTTI_INLINE void prepare_step(const Channel& channel, int distance) {
  const Launch& call = channel.call;
  const Schedule& schedule = call.schedule;
  const Plan& plan = schedule.plan;
  Work& work = channel.work();
  const bool widens = CONVERTS && plan.widens;
  int ranks = channel.comm.ranks;
  if (distance >= ranks) return;
  // Ranks start from their next, so that links are evenly loaded.
  int me = channel.me(), rank = me + distance < ranks ? me + distance : me + distance - ranks;
  u32 last = channel.round, next = channel.round + 1, reduce_step = plan.reads_peers, turn = channel.step - reduce_step;
  auto chunk = [&](Span span, u32 turn) { return schedule.chunk_of(span, blockIdx.x, turn); };
  auto received = [&](int owner, u32 turn) {
    return schedule.chunk_of(plan.receive_span(owner), blockIdx.x, turn, widens);
  };
  auto scratch = [&](Slot slot, u32 round) {
    return Cursor{channel.staging(slot.rank, round) + (slot.index * schedule.chunk << widens), CachePolicy::Soon};
  };
  auto output = [&](Span span) { return Cursor{call.output + span.start, call.policy}; };

  // The table has a push for each peer, or one for all. Then it has what is collected or concatenated.
  bool is_sending = channel.step + plan.writes_peers < schedule.rounds && plan.sends_to.has_other_than(me);
  u32 pushes = !is_sending ? 0 : plan.stages_once() ? 1 : ranks - 1;
  u32 collects = channel.step > reduce_step && plan.receives_from.has_other_than(me) ? ranks - 1 : 0;
  Span own = channel.step < reduce_step ? Span{} : chunk(plan.own_span(me, channel.ends), turn);

  if (own.len && plan.sources.has(rank)) {
    Cursor source = rank == me ? Cursor{call.input + own.start, call.policy} : scratch(plan.input_slot(rank, me), last);
    int index = rank - plan.sources.first;
    if (plan.concatenates) work.copy[pushes + index] = {source, output(received(rank, turn)), own.len};
    else work.reduction.from[index] = source;
  }
  // In place, a reduce-copy of this rank's input alone has nothing to write here.
  const bool is_in_place = !plan.reads_peers && call.input == call.output + plan.receive_span(me).start;
  const bool keeps = plan.destinations.has(me) && !is_in_place;
  const int readers = plan.destinations.count() - plan.destinations.has(me);
  if (rank == me) {
    work.copies = pushes + collects + (own.len && plan.concatenates ? plan.sources.count() : 0);
    work.blocks = 1;
    work.tiles = tiles_in(schedule.chunk << widens);
    work.reduction.bytes = plan.concatenates ? 0 : own.len;
    if (!own.len) return;
    work.reduction.source_count = plan.sources.count();
    work.reduction.destination_count = keeps + (plan.pushes ? readers : readers > 0);
    if (keeps) work.reduction.to[0] = output(received(me, turn));
    if (!plan.pushes) work.reduction.to[keeps] = scratch(plan.result_slot(me, me), next);
    return;
  }
  if (plan.pushes && own.len && plan.destinations.has(rank))
    work.reduction.to[keeps + min(distance, readers) - 1] = scratch(plan.result_slot(me, rank), next);
  if (distance <= pushes) {
    Span span = chunk(plan.send_span(rank, channel.ends), channel.step);
    // In one shot the reduce-copy reads this input again at the next step.
    Cursor sent = {call.input + span.start, plan.sends_alike ? CachePolicy::Soon : call.policy};
    bool is_wanted = plan.stages_once() || plan.sends_to.has(rank);
    work.copy[distance - 1] = {sent, scratch(plan.input_slot(me, rank), next), is_wanted ? span.len : 0};
  }
  if (collects) {
    Span span = received(rank, turn - 1);
    work.copy[pushes + distance - 1] = {scratch(plan.result_slot(rank, me), last), output(span), span.len};
  }
}

// Notes this rank's own part in a direct reduce-copy, which all channels share. The control warp adds the peers' from
// their headers.
TUTTI_INLINE void prepare_direct(const Channel& channel) {
  const Launch& call = channel.call;
  const Plan& plan = call.schedule.direct;
  int me = channel.me();
  measure(channel.work(), plan, me, channel.ends, call.schedule.channels);
  lend(channel.work(), plan, me, call.input + plan.send_span(me, channel.ends).start,
       call.output + plan.receive_span(me).start, call.output, call.policy);
}

// Spares L2 from writing back the slots that only this block reads, which it now has. Its next signal orders this
// before the peers' next writes.
TUTTI_INLINE void discard_read_slots(const Channel& channel) {
  __syncthreads();
  const Plan& plan = channel.call.schedule.plan;
  u32 chunk = channel.call.schedule.chunk;
#pragma unroll 1
  for (u32 at = threadIdx.x * CACHE_LINE; at < chunk * plan.slots; at += THREADS * CACHE_LINE) {
    bool is_for_peers = !plan.pushes && at - channel.me() * chunk < chunk;
    if (!is_for_peers) discard_line(channel.staging(channel.me(), channel.round) + at);
  }
}

TUTTI_INLINE void do_work(const Channel& channel, const Aliases* aliases) {
#if MULTICAST
  if (channel.mode == Mode::Direct)
    if (u64 done = reduce_in_switch(channel.work(), channel.call.device_op, *aliases, channel.comm.ranks))
      return reduce_any(channel.work().reduction, channel.call.device_op, done, channel.work().own_part(),
                        channel.work().blocks);
#endif
  perform(channel.work(), channel.call.device_op);
  if (channel.mode == Mode::Staged && channel.call.discards) discard_read_slots(channel);
}

// The staged and direct protocols, which begin alike: only the headers tell whether all ranks expose their buffers.
// A rank that exposes nothing knows that the call will be staged, and sends data with its header.
TUTTI_INLINE void run_in_steps(Channel& channel, const Aliases* aliases) {
  const Launch& call = channel.call;
  // The first step is prepared while the channel is entered, for an even round and for an odd one.
  Channel guess = {channel.comm, call, threadIdx.x / (THREADS / 2), 0, Mode::HeaderExchange, channel.ends};
  if (!call.key) prepare_step(guess, threadIdx.x % (THREADS / 2));
  wait_for_stream();
  if (!enter<true>(channel)) return;
  if (CONVERTS && call.device_op.scalar != Scalar::None) note_scalars(channel);
#pragma unroll 1
  for (bool must_listen = call.split.continues();;) {
    bool is_staged = channel.mode == Mode::Staged || !call.key;
    if (is_staged && (must_listen || channel.mode == Mode::Staged)) prepare_step(channel, threadIdx.x);
    if (!must_listen) {
      if (channel.mode == Mode::Staged) __syncthreads();
    } else if (channel.mode != Mode::HeaderExchange) {
      if (!hear_signals(channel)) return;
      if (channel.mode == Mode::Direct) break;
    } else {
      if (call.key && threadIdx.x == 0) prepare_direct(channel);
      receive_headers(channel, true);
      if (!agree(channel)) return;
      // Every peer's block is resident by now, so the next kernel cannot take its place. Behind a long call, a wide one
      // would only keep multiprocessors from the program.
      if (!WIDE || call.policy == CachePolicy::Soon) admit_next_kernel();
      bool keys_differ = notes().findings & Notes::KEYS_DIFFER;
      channel.mode = is_staged || keys_differ ? Mode::Staged : Mode::Direct;
      if (keys_differ) {
        // The ranks that exposed have sent no data yet, so all start again.
        if (blockIdx.x == 0 && threadIdx.x == 0) channel.comm.status(channel.me()).fell_back = call.number;
        channel.step = 0;
        must_listen = false;
        continue;
      }
    }
    if (is_staged || channel.mode == Mode::Direct) do_work(channel, aliases);
    if (channel.mode == Mode::Staged && channel.step == call.schedule.rounds) {
      __syncthreads();
      break;
    }
    if (channel.mode == Mode::HeaderExchange) exchange_headers(channel, true, is_staged, aliases);
    else signal(channel);
    ++channel.step;
    must_listen = true;
    if (call.split.pauses()) return leave(channel, true);
  }
  leave(channel, false);
}

}  // namespace tutti
