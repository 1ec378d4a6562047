// One end of one channel of a connection, on which one thread makes progress. Nothing here waits for a peer: a thread
// that cannot go on returns, and its block serves others.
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
  // If not 0, the packets lie in an eager ring with this many bits.
  u8 ring_bits;
};

// What a connection's channel keeps in device memory. Only a paused launch leaves more than the round.
struct P2pWord {
  u32 busy : 1, protocol : 3, transfer : 28;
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
  // How far this end has come in the channel's eager ring.
  u32 position;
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
  // Whether it has yet to leave its channel. A register for this would spill.
  bool is_open;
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
  // A connection's header has no SCALAR, so its word lies there, and then a paused transfer's signals and the
  // position.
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

// Follows a signal, for a peer whose stream may be waiting for it.
TUTTI_INLINE void ring_doorbell(Connection connection) {
  if (!connection.comm.uses_doorbells()) return;
  fence(MemoryScope::System);
  connection.comm.status(connection.transfer.peer).doorbell = 1;
}

// Compares the other end's signature with this one's, and fails if they differ.
TUTTI_INLINE bool agrees(Connection connection, Packet count, Packet kind) {
  if (count.data() == connection.item.bytes && kind.data() == connection.transfer.kind) return true;
  report_unequal(connection.caller(), connection.sends(), connection.transfer.peer,
                 {connection.item.bytes, connection.transfer.kind}, {count.data(), kind.data()});
  return abandon(connection), false;
}

}  // namespace tutti
