// One end of one channel of a connection, on which one thread makes progress. It follows the planning crate's p2p.rs,
// which the simulator checks. Nothing here waits for a peer: a thread that cannot go on returns, and its block serves
// others.
#pragma once
#include "comm/rounds.cuh"

namespace tutti {

// What a thread asks its block to copy.
struct CopyRequest {
  enum Kind : u8 { Plain, FromSlot, Pack, Unpack };
  Copy copy;
  // That of the packets.
  u32 round;
  u16 transfer;
  Kind kind;
};

// What a connection's channel keeps in device memory. Only a paused launch leaves more than the round.
struct P2pWord {
  u32 busy : 1, protocol : 2, transfer : 29;
  u32 round;
};

// A channel of the transfers that one launch has for one end of a connection, or of a copy within the GPU.
struct Item {
  enum State : u8 { Over, Live, Paused, Lending };
  // Each end has two halves of headers in its own memory, which the other writes.
  Address own_end, other_end;
  // This channel's share of the present transfer, and that transfer's whole size.
  Address data, local_to;
  u64 len, bytes;
  // The last round that this end signalled, and the signals that it has sent for the present transfer.
  u32 round, signals, shards;
  WaitState wait_state;
  u16 transfer, end, channel;
  P2pProtocol protocol;
  State state;
  // Whether the present step is the transfer's last, and whether a copy has been made since the last fence.
  bool is_last, is_dirty;
  // Whether it may need a peer's block that is not yet resident.
  bool is_unsure;
  // Whether the present step must be concluded once its copy is made.
  bool must_conclude;
  // Whether it receives, and its rank has a stale mapping.
  bool is_stale;
};

struct Connection {
  Item& item;
  const Transfer& transfer;
  const Comm& comm;

  TUTTI_INLINE bool sends() const { return transfer.role != Role::Receive; }
  TUTTI_INLINE Caller caller() const { return {comm, transfer.number, transfer.me}; }
  TUTTI_INLINE u64 key() const {
    if (item.bytes <= comm.p2p.inline_up_to) return 0;
    return item.is_stale && transfer.key == POINTER_KEY ? STALE_KEY : transfer.key;
  }

  TUTTI_INLINE Address end_of(int rank, int peer, bool sends) const {
    return comm.scratch_of(rank) + comm.p2p_ends_at +
           ((2 * peer + sends) * comm.p2p.channels + item.channel) * 2 * HEADER_BYTES;
  }
  TUTTI_INLINE static Address header(Address end, u32 round, Field field) {
    return end + round % 2 * HEADER_BYTES + field * sizeof(Packet);
  }
  TUTTI_INLINE Packet heard(u32 round, Field field) const { return peek(header(item.own_end, round, field)); }
  // A connection's header has no SCALAR, so its word and the count of a paused transfer's signals lie there.
  TUTTI_INLINE volatile u64* word() const { return &global<u64>(header(item.own_end, 0, SCALAR)); }

  // Data lies in the receiver's memory.
  TUTTI_INLINE Address inbox(u32 round) const {
    auto [from, to] = ranks();
    return comm.scratch_of(to) + comm.p2p_inboxes_at +
           ((from * comm.p2p_inline_channels + item.channel) * 2 + round % 2) * 2 * comm.p2p.inline_room;
  }
  TUTTI_INLINE Address slot(u32 round) const {
    auto [from, to] = ranks();
    return comm.scratch_of(to) + comm.p2p_slots_at +
           u64(((from - (from > to)) * comm.p2p.channels + item.channel) * 2 + round % 2) * comm.p2p.slot;
  }

  struct Pair {
    int from, to;
  };
  TUTTI_INLINE Pair ranks() const {
    return sends() ? Pair{transfer.me, transfer.peer} : Pair{transfer.peer, transfer.me};
  }
};

// Finds a shard whose rows a list counts. If the list has more rows than its buffer, that is reported.
TUTTI_OUTLINE Span count_rows(const Transfer& transfer, const Comm& comm) {
  u64 room = transfer.bytes / transfer.row, rows = 0;
  Span shard = {};
#pragma unroll 4
  for (int rank = 0; rank < comm.ranks; ++rank) {
    u64 count = global<volatile u64>(transfer.counts + rank * sizeof(u64));
    if (rank == transfer.peer) shard = {transfer.buffer + rows * transfer.row, count * transfer.row};
    rows += min(count, ~rows);
  }
  if (rows <= room) return shard;
  report(Caller{comm, transfer.number, transfer.me},
         transfer.role == Role::Receive ? FaultKind::OutputOverflow : FaultKind::InputOverflow,
         [&](volatile Fault& fault) { fault.signatures[0].word[0] = rows, fault.signatures[0].word[1] = room; });
  return {0, ~0ull};
}

// The address and the size of a transfer's data. A size of all ones is that of one which has failed.
TUTTI_INLINE Span resolve(const Transfer& transfer, const Comm& comm) {
  return transfer.counts ? count_rows(transfer, comm) : Span{transfer.buffer, transfer.bytes};
}

// Ends a work item that has failed. A receiver that has lent its buffer is left to take it back.
TUTTI_INLINE void abandon(Connection connection) {
  Item& item = connection.item;
  give_up(connection.caller());
  item.state = Item::Over;
  if (connection.transfer.role == Role::Send) send(Connection::header(item.other_end, 0, QUIT), Packet::of(1, 0));
  if (connection.transfer.role == Role::Receive && item.signals && item.protocol == P2pProtocol::Direct &&
      connection.key() == POINTER_KEY)
    item.state = Item::Lending;
}

// A sender whose header has come may be inside the buffer, until it signals again or quits.
TUTTI_OUTLINE void take_back(Connection connection) {
  u32 header_exchange = connection.item.round + 1 - connection.item.signals;
  end_lease(connection.caller(), connection.transfer.peer, [&] {
    Packet key = connection.heard(header_exchange, KEY);
    // A header that was heard may since have been refreshed.
    bool has_exposed = connection.item.signals > 1 || key.is_of(header_exchange) && key.data() == POINTER_KEY;
    bool is_inside = has_exposed && !connection.heard(header_exchange + 1, COUNT).is_of(header_exchange + 1);
    return is_inside && !connection.heard(0, QUIT).data();
  });
}

// Takes up this channel's share of the work item's present transfer. Returns false if it has none.
TUTTI_INLINE bool begin(Connection connection) {
  Item& item = connection.item;
  const P2pTuning& tuning = connection.comm.p2p;
  Span whole = resolve(connection.transfer, connection.comm);
  if (whole.len == ~0ull) return abandon(connection), false;
  u32 channels = tuning.channels_for(whole.len);
  Span share = share_of(whole.len, item.channel, channels);
  item.data = whole.start + share.start, item.len = share.len, item.bytes = whole.len;
  item.shards = max((share.len + tuning.slot - 1) >> (__ffs(tuning.slot) - 1), 1ull);
  item.protocol = whole.len <= tuning.inline_up_to ? P2pProtocol::Inline
                  : connection.transfer.key        ? P2pProtocol::Direct
                                                   : P2pProtocol::Staged;
  return item.channel < channels;
}

TUTTI_INLINE bool is_sound_copy(const Transfer& sender) {
  return sender.bytes == (&sender)[1].bytes && sender.kind == (&sender)[1].kind;
}

// The same for a copy within the GPU, whose receiving end is the next transfer.
TUTTI_INLINE void begin_local(Connection connection) {
  Item& item = connection.item;
  const Transfer &sender = connection.transfer, &receiver = (&sender)[1];
  Span from = resolve(sender, connection.comm), to = resolve(receiver, connection.comm);
  if (from.len == ~0ull || to.len == ~0ull) return abandon(connection);
  if (from.len != to.len || sender.kind != receiver.kind) {
    report_unequal(connection.caller(), true, receiver.me, {from.len, sender.kind}, {to.len, receiver.kind});
    return abandon(connection);
  }
  Span share = share_of(from.len, item.channel, sender.channels);
  item.data = from.start + share.start, item.local_to = to.start + share.start, item.len = share.len;
}

// As `refresh_flags`.
TUTTI_OUTLINE void refresh_connection(Connection connection) {
  u32 round = connection.item.round;
  for (Field field : {COUNT, KIND, KEY, OUTPUT})
    send(Connection::header(connection.item.own_end, round, field), Packet::of(0, round));
  if (!connection.sends() && connection.item.channel < connection.comm.p2p_inline_channels)
    for (u32 at = 0; at < 2 * connection.comm.p2p.inline_room; at += sizeof(Packet))
      send(connection.inbox(round) + at, Packet::of(0, round));
  fence(connection.comm.reach);
}

// Opens the next round. The first of a transfer carries its header.
TUTTI_INLINE void signal(Connection connection) {
  Item& item = connection.item;
  const Comm& comm = connection.comm;
  if (must_refresh(item.round)) refresh_connection(connection);
  if (item.is_dirty) release(comm.reach);
  item.is_dirty = false;
  u32 round = ++item.round;
  auto put = [&](Field field, u64 data) {
    send(Connection::header(item.other_end, round, field), Packet::of(data, round));
  };
  put(COUNT, item.bytes);
  if (item.signals++ == 0) {
    put(KIND, connection.transfer.kind);
    put(KEY, connection.key());
    put(OUTPUT, item.data - connection.transfer.base);
    if (connection.sends() && connection.key() == POINTER_KEY) {
      // Either this sees a failing receiver's revocation, or that receiver sees our header and waits for us.
      total_fence(comm.reach);
      if (comm.head(connection.transfer.me).condition != Condition::Working) abandon(connection);
    }
  }
  if (!comm.uses_doorbells()) return;
  fence(MemoryScope::System);
  comm.status(connection.transfer.peer).doorbell = 1;
}

// Passes the time after a poll that found nothing. A launch that `pauses` looks for trouble once, and then leaves.
TUTTI_INLINE void idle(Connection connection, bool pauses) {
  WaitState& wait_state = connection.item.wait_state;
  if (pauses && wait_state.polls == WaitState::LONG && wait_state.gone == NOBODY) {
    post_wait(connection.comm.status(connection.transfer.me).paused, connection.transfer.number,
              connection.transfer.peer);
    connection.item.state = Item::Paused;
    return;
  }
  wait_state.polls = pauses ? WaitState::LONG : wait_state.polls + 1;
  if (wait_state.polls >= WaitState::LONG)
    wait_state = begin_wait(connection.caller(), connection.transfer.peer, wait_state);
  if (wait_state.polls == WaitState::OVER) abandon(connection);
}

TUTTI_INLINE void end_wait(Connection connection) {
  if (connection.item.wait_state.polls >= WaitState::LONG)
    end_wait(connection.comm.status(connection.transfer.me).polling);
  connection.item.wait_state = {0, NOBODY};
}

// Polls for the other end's signal, and checks it if it is a header. `peer_output` is where a direct sender writes.
TUTTI_INLINE bool hear(Connection connection, bool pauses, Address& peer_output) {
  Item& item = connection.item;
  u32 round = item.round;
  Packet count = connection.heard(round, COUNT);
  if (item.signals == 1) {
    Packet kind = connection.heard(round, KIND), key = connection.heard(round, KEY),
           address = connection.heard(round, OUTPUT);
    if (!(count.is_of(round) & kind.is_of(round) & key.is_of(round) & address.is_of(round)))
      return idle(connection, pauses), false;
    if (count.data() != item.bytes || kind.data() != connection.transfer.kind) {
      report_unequal(connection.caller(), connection.sends(), connection.transfer.peer,
                     {item.bytes, connection.transfer.kind}, {count.data(), kind.data()});
      return abandon(connection), false;
    }
    u64 senders_key = connection.sends() ? connection.key() : key.data();
    if (item.protocol != P2pProtocol::Inline)
      item.protocol = !senders_key                     ? P2pProtocol::Staged
                      : key.data() == connection.key() ? P2pProtocol::Direct
                                                       : P2pProtocol::Late;
    if (item.protocol == P2pProtocol::Late && item.channel == 0)
      connection.comm.status(connection.transfer.me).fell_back = connection.transfer.number;
    peer_output = connection.transfer.base + address.data();
  } else if (!count.is_of(round)) {
    return idle(connection, pauses), false;
  }
  end_wait(connection);
  if (item.protocol != P2pProtocol::Inline) acquire(connection.comm.reach);
  return true;
}

// The copy of an end that has heard all its signals answered. It is empty if there is none.
TUTTI_INLINE CopyRequest step(Connection connection, Address peer_output) {
  Item& item = connection.item;
  bool sends = connection.sends(), is_late = item.protocol == P2pProtocol::Late || item.protocol == P2pProtocol::Direct;
  bool has_slots = item.protocol == P2pProtocol::Staged || item.protocol == P2pProtocol::Late;
  u64 shard = has_slots ? connection.comm.p2p.slot : item.protocol == P2pProtocol::Direct && !sends ? 0 : item.len;
  u32 delay = is_late + !sends, round = item.round + sends;
  Span span = item.signals < delay ? Span{} : Span{item.data, item.len}.part((item.signals - delay) * shard, shard);
  item.is_last = item.signals == (has_slots ? item.shards : 1) + is_late;

  Cursor own = {span.start, connection.transfer.policy};
  Cursor other = item.protocol == P2pProtocol::Direct
                     ? Cursor{peer_output, own.policy}
                     : Cursor{has_slots ? connection.slot(round) : connection.inbox(round), CachePolicy::Soon};
  CopyRequest::Kind kind = item.protocol == P2pProtocol::Inline     ? (sends ? CopyRequest::Pack : CopyRequest::Unpack)
                           : !sends && connection.transfer.discards ? CopyRequest::FromSlot
                                                                    : CopyRequest::Plain;
  return {{sends ? own : other, sends ? other : own, span.len}, round, item.transfer, kind};
}

}  // namespace tutti
