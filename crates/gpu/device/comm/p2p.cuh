// The steps of a transfer that is not eager. They follow the planning crate's slice.rs, which the simulator checks.
#pragma once
#include "comm/eager.cuh"

namespace tutti {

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
  const bool is_eager = connection.transfer.is_message && whole.len <= connection.comm.eager.limit;
  u32 channels = is_eager ? connection.comm.eager.channels_for(whole.len) : tuning.channels_for(whole.len);
  Span share = share_of(whole.len, item.channel, channels);
  item.data = whole.start + share.start, item.len = share.len, item.bytes = whole.len;
  item.shards = max((share.len + tuning.slot - 1) >> (__ffs(tuning.slot) - 1), 1ull);
  item.protocol = is_eager                           ? P2pProtocol::Eager
                  : whole.len <= tuning.inline_up_to ? P2pProtocol::Inline
                  : connection.transfer.key          ? P2pProtocol::Direct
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
  for (int field = COUNT; field <= OUTPUT; ++field)
    send(Connection::header(connection.item.own_end, round, Field(field)), Packet::of(0, round));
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
  ring_doorbell(connection);
}

// Whether it is the part of a large message that keeps its place among the eager ones.
TUTTI_INLINE bool leaves_signature(Connection connection) {
  return connection.transfer.is_message && connection.item.channel == 0;
}

// Polls for the other end's signal, and checks it if it is a header. `peer_output` is where a direct sender writes.
TUTTI_INLINE bool hear(Connection connection, bool pauses, Address& peer_output) {
  Item& item = connection.item;
  u32 round = item.round;
  Packet count = connection.heard(round, COUNT);
  if (item.signals == 1) {
    const bool takes_signature = leaves_signature(connection) && !connection.sends();
    if (takes_signature && !hear_signature(connection, ring_of(connection), pauses)) return false;
    Packet kind = connection.heard(round, KIND), key = connection.heard(round, KEY),
           address = connection.heard(round, OUTPUT);
    if (!(count.is_of(round) & kind.is_of(round) & key.is_of(round) & address.is_of(round)))
      return idle(connection, pauses), false;
    if (!agrees(connection, count, kind)) return false;
    if (takes_signature) give_credit(connection, Ring::HEADER);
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
