// A channel's rounds. The first of a call is its header exchange, which carries the headers. All threads call these.
//
// A launch that `pauses` ends after its next signal, and the following launch `continues` at the wait for it.
#pragma once
#include "shared_gpu/doorbell.cuh"

namespace tutti {

// Takes the channel for this call, or takes it up again. Returns false if there is nothing to do.
template <bool MAY_EXPOSE = false>
TUTTI_INLINE bool enter(Channel& channel) {
  const Launch& call = channel.call;
  if (threadIdx.x == CONTROL_WARP) {
    Condition condition = channel.comm.head(channel.me()).condition;
    bool is_stale = MAY_EXPOSE && channel.comm.head(channel.me()).has_stale_mapping;
    ChannelWord found = bit_cast<ChannelWord>(fetch_or(channel.word(), !call.split.continues()));
    bool entered = condition == Condition::Working && found.busy == call.split.continues();
    notes().word = found;
    notes().entered = entered;
    is_stale &= call.key == POINTER_KEY;
    if (MAY_EXPOSE) notes().is_stale = is_stale;
    notes().findings = is_stale ? Notes::KEYS_DIFFER : 0;
    if (!entered) refuse(channel.caller(), call.split.continues(), condition);
    if (call.split.continues() && blockIdx.x == 0) end_wait(channel.comm.status(channel.me()).paused);
  }
  __syncthreads();
  channel.round = notes().word.round;
  channel.step = notes().word.step;
  channel.mode = Mode(notes().word.mode);
  return notes().entered;
}

// Ends this launch, leaving the channel idle or paused.
TUTTI_INLINE void leave(const Channel& channel, bool paused) {
  if (threadIdx.x != CONTROL_WARP) return;
  ChannelWord left = {paused, paused ? u32(channel.mode) : 0, paused ? u32(channel.step) : 0, channel.round};
  const_cast<volatile u64&>(channel.word()) = bit_cast<u64>(left);
}

// Flags have 32 bits. Twice in each cycle, every flag in the half that was just read is made recent, so that
// none grows old enough to pass for new. Peers write there again only after our next signal.
TUTTI_INLINE bool must_refresh(u32 round) { return round % 0x80000000 / 2 == 0x7ffffffc / 2; }

TUTTI_OUTLINE void refresh_flags(Channel channel) {
  const Comm& comm = channel.comm;
  auto refresh = [&](Address start, u32 bytes) {
#pragma unroll 1
    for (u32 at = threadIdx.x * sizeof(Packet); at < bytes; at += THREADS * sizeof(Packet))
      send(start + at, Packet::of(0, channel.round));
  };
  __syncthreads();
#pragma unroll 1
  for (int rank = 0; rank < comm.ranks; ++rank) {
    refresh(channel.header(rank, channel.me(), channel.round, COUNT), QUIT * sizeof(Packet));
    refresh(channel.header(rank, channel.me(), channel.round, SCALAR), sizeof(Packet));
  }
  if (blockIdx.x < comm.inline_channels)
    refresh(channel.inbox(0, channel.me(), channel.round, 0), comm.ranks * comm.inline_bytes);
  fence(comm.reach);
  __syncthreads();
}

// Opens the next round, in which `tell(peer, put)` sends each peer its packets. With `publishes`, they follow all
// that this block has done.
template <class Tell>
TUTTI_INLINE void open_round(Channel& channel, bool publishes, Tell tell) {
  if (must_refresh(channel.round)) refresh_flags(channel);
  ++channel.round;
  if (publishes) finish_stores(), __syncthreads();
  bool keeps_doorbell = channel.comm.uses_doorbells() && blockIdx.x == 0 && threadIdx.x >= CONTROL_WARP;
  if (keeps_doorbell) silence_doorbell(channel);
  channel.for_each_peer([&](int peer) {
    if (publishes) release(channel.comm.reach);
    tell(peer, [&](Field field, u64 data) {
      send(channel.header(channel.me(), peer, channel.round, field), Packet::of(data, channel.round));
    });
  });
  if (keeps_doorbell) ring_if_last(channel);
}

// Only premultiplied sums have this further packet in their headers. They are never inline.
TUTTI_INLINE void hear_scalar(const Channel& channel, int peer) {
  Packet scalar;
  bool heard = wait_until(channel.caller(), [&] {
    scalar = peek(channel.header(peer, channel.me(), channel.round, SCALAR));
    return scalar.is_of(channel.round) ? NOBODY : peer;
  });
  scalars()[peer] = scalar.data();
  if (channel.call.split.pauses()) global<u64>(channel.kept_scalar(peer)) = scalar.data();
  if (!heard) channel.note(Notes::GAVE_UP);
}

// Notes the scalars that a launch will not hear: its own, and the peers' if it continues after the header exchange.
TUTTI_INLINE void note_scalars(const Channel& channel) {
  if (threadIdx.x == CONTROL_WARP) scalars()[channel.me()] = channel.call.device_op.own_scalar();
  if (channel.mode != Mode::HeaderExchange)
    channel.for_each_peer([&](int peer) { scalars()[peer] = global<u64>(channel.kept_scalar(peer)); });
}

// Without `aliases`, peers have this rank's buffers at the same addresses.
TUTTI_INLINE void exchange_headers(Channel& channel, bool may_expose, bool publishes,
                                   const Aliases* aliases = nullptr) {
  const Launch& call = channel.call;
  const bool is_stale = may_expose && notes().is_stale;
  open_round(channel, publishes, [&](int peer, auto put) {
    put(COUNT, call.signature.word[0]);
    put(KIND, call.signature.word[1]);
    put(KEY, is_stale ? STALE_KEY : call.key);
    if (may_expose && channel.has_scalar()) put(SCALAR, call.device_op.own_scalar());
    if (!may_expose || !call.key) return;
    Shifts shifts = aliases ? aliases->peers[peer] : Shifts{};
    put(INPUT, call.input + shifts.input - call.input_base + call.schedule.direct.send_span(peer, channel.ends).start);
    put(OUTPUT, call.output + shifts.output - call.output_base + call.schedule.direct.receive_span(peer).start);
  });
}

TUTTI_INLINE void signal(Channel& channel) {
  open_round(channel, true, [&](int, auto put) { put(COUNT, 0); });
}

// The control warp waits for every peer's header and notes what it finds. Other threads pass straight through.
TUTTI_INLINE void receive_headers(const Channel& channel, bool may_expose) {
  const Launch& call = channel.call;
  u64 key = may_expose ? call.key : 0;
  channel.for_each_peer([&](int peer) {
    Condition condition = Condition::Working;
    if (key == POINTER_KEY) {
      // Either this sees a failing peer's revocation, or that peer sees our header and waits for us: see `fail`.
      total_fence(channel.comm.reach);
      condition = channel.comm.head(channel.me()).condition;
    }
    Packet field[OUTPUT + 1];
    bool heard = wait_until(channel.caller(), [&] {
#pragma unroll
      for (int name = COUNT; name <= (may_expose ? OUTPUT : KEY); ++name)
        field[name] = peek(channel.header(peer, channel.me(), channel.round, Field(name)));
      auto has = [&](Field name) { return field[name].is_of(channel.round); };
      bool is_signed = has(COUNT) & has(KIND) & has(KEY);
      return is_signed && (!key || !field[KEY].data() || has(INPUT) & has(OUTPUT)) ? NOBODY : peer;
    });
    if (!heard || condition != Condition::Working) return channel.note(Notes::GAVE_UP);
    if (field[COUNT].data() != call.signature.word[0] || field[KIND].data() != call.signature.word[1])
      return channel.note(Notes::MISMATCH);
    if (!may_expose) return;
    acquire(channel.comm.reach);
    if (field[KEY].data() != key) channel.note(Notes::KEYS_DIFFER);
    Address given = call.input_base + field[INPUT].data(), taken = call.output_base + field[OUTPUT].data();
    if (key) lend(channel.work(), call.schedule.direct, peer, given, taken, call.output, call.policy);
    if (channel.has_scalar()) hear_scalar(channel, peer);
  });
}

// Ends the round for the whole block. Returns false, after failing the call, if any thread found cause.
TUTTI_INLINE bool agree(const Channel& channel) {
  __syncthreads();
  u32 trouble = notes().findings & (Notes::GAVE_UP | Notes::MISMATCH);
  if (trouble && threadIdx.x == CONTROL_WARP) fail(channel, trouble == Notes::MISMATCH);
  return !trouble;
}

// The control warp waits for every peer's signal. Other threads pass straight through.
TUTTI_INLINE void await_signals(const Channel& channel) {
  channel.for_each_peer([&](int peer) {
    if (!wait_until(channel.caller(), [&] { return channel.has_signalled(peer, channel.round) ? NOBODY : peer; }))
      channel.note(Notes::GAVE_UP);
  });
}

// Ends a round whose signals publish what the peers have done.
TUTTI_INLINE bool hear_signals(const Channel& channel) {
  await_signals(channel);
  channel.for_each_peer([&](int) { acquire(channel.comm.reach); });
  return agree(channel);
}

}  // namespace tutti
