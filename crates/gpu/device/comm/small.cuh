// The short way for a work item that is one small transfer: a warp sees it through alone, with all worked out before
// the stream's earlier work has ended. To the other end it looks like any other.
#pragma once
#include "comm/inline.cuh"
#include "comm/p2p.cuh"

namespace tutti {

// Each thread carries eight bytes of each row, which makes a channel's inline room.
constexpr int SMALL_ROW = 8 * WARP_THREADS, SMALL_ROWS = 1024 / SMALL_ROW;

TUTTI_INLINE bool is_small(const Item& item, const Transfer& transfer) {
  return item.state == Item::Live && transfer.queued == 1 && item.len <= SMALL_ROWS * SMALL_ROW &&
         item.protocol == (transfer.is_message ? P2pProtocol::Eager : P2pProtocol::Inline);
}

// One thread's part of such a transfer's data. `place(row)` is where its packet of a row lies.
struct SmallRows {
  const Item& item;
  const u32 mine = 8 * FullWarp::rank(), len = item.len;
  const Address data = item.data + mine;
  const bool is_whole = (item.data | len) % 8 == 0;
  u64 payload[SMALL_ROWS];

  TUTTI_INLINE bool has(int row) const { return mine + row * SMALL_ROW < len; }

  TUTTI_INLINE void load_ahead(bool sends) {
#pragma unroll
    for (int row = 0; row < SMALL_ROWS; ++row)
      payload[row] = sends && is_whole && has(row) ? global<u64>(data + row * SMALL_ROW) : 0;
  }

  template <class Place>
  TUTTI_INLINE void pack(Place place, u32 flag) const {
    if (is_whole) {
#pragma unroll
      for (int row = 0; row < SMALL_ROWS; ++row)
        if (has(row)) send(place(row), Packet::of(payload[row], flag));
      return;
    }
#pragma unroll 1
    for (int row = 0; has(row); ++row)
      send(place(row), Packet::of(load_payload(data + row * SMALL_ROW, len - mine - row * SMALL_ROW), flag));
  }

  // Waits for the other end's signature, and a receiver for its packets too. Returns false if the transfer has failed.
  template <class Header, class Place>
  TUTTI_INLINE bool hear(Connection connection, Header header, Place place, u32 flag) {
    const bool sends = connection.sends();
    bool differs;
    bool heard = wait_until(connection.caller(), [&] {
      Packet count = peek(header(COUNT)), their_kind = peek(header(KIND)), packet[SMALL_ROWS];
      bool has_all = true;
#pragma unroll
      for (int row = 0; row < SMALL_ROWS; ++row)
        packet[row] = !sends && has(row) ? peek(place(row)) : Packet::of(0, flag);
#pragma unroll
      for (int row = 0; row < SMALL_ROWS; ++row) payload[row] = packet[row].data(), has_all &= packet[row].is_of(flag);
      differs =
          count.data() != const_cast<const volatile u64&>(item.bytes) || their_kind.data() != connection.transfer.kind;
      bool is_signed = count.is_of(flag) & their_kind.is_of(flag);
      return is_signed && (has_all || differs) ? NOBODY : connection.transfer.peer;
    });
    heard = warp_all(heard);
    if (heard && !differs) return true;
    if (FullWarp::rank() == 0 && (!heard || agrees(connection, peek(header(COUNT)), peek(header(KIND)))))
      abandon(connection);
    return false;
  }

  TUTTI_INLINE void unpack() {
    // Reading this again spares its registers during the wait.
    const Address output = item.data + 8 * FullWarp::rank();
    if (is_whole) {
#pragma unroll
      for (int row = 0; row < SMALL_ROWS; ++row)
        if (has(row)) global<u64>(output + row * SMALL_ROW) = payload[row];
      return;
    }
#pragma unroll 1
    for (int row = 0; has(row); ++row) {
      store_payload(output + row * SMALL_ROW, payload[0], len - mine - row * SMALL_ROW);
#pragma unroll
      for (int later = 1; later < SMALL_ROWS; ++later) payload[later - 1] = payload[later];
    }
  }
};

// Takes the channel once the stream's earlier work has ended, and returns whether it could. `load` comes between.
template <class Load>
TUTTI_INLINE bool enter_small(Connection connection, P2pWord& word, Load load) {
  const bool leads = FullWarp::rank() == 0;
  volatile Condition& condition = connection.comm.head(connection.transfer.me).condition;
  volatile u64* const at = connection.word();
  wait_for_stream();
  Condition found_condition = condition;
  u64 found = leads ? fetch_or(*at, 1) : 0;
  load();
  word = bit_cast<P2pWord>(warp_first(found));
  if (!warp_any(found_condition != Condition::Working || word.busy)) return true;
  if (leads) refuse(connection.caller(), false, condition);
  return false;
}

// A part of an uneven collective. `admit` is called once the other end has been heard.
template <class Admit>
TUTTI_INLINE void run_small_transfer(Connection connection, Admit admit) {
  Item& item = connection.item;
  const bool sends = connection.sends(), leads = FullWarp::rank() == 0;
  SmallRows rows = {item};
  const Address inbox = connection.inbox(0) + 2 * rows.mine, other_end = item.other_end;
  const u32 inbox_half = 2 * connection.comm.p2p.inline_room;
  // COUNT, KIND, an empty KEY, and what nobody reads.
  const Field field = Field(min(FullWarp::rank(), u32(OUTPUT)));
  const u64 bytes = item.bytes, kind = connection.transfer.kind;
  const u64 value = field == COUNT ? bytes : field == KIND ? kind : 0;

  P2pWord word;
  if (!enter_small(connection, word, [&] { rows.load_ahead(sends); })) return;
  if (must_refresh(word.round)) {
    if (leads) item.round = word.round, refresh_connection(connection);
    warp_sync();
  }
  const u32 round = word.round + 1;
  auto place = [packets = inbox + round % 2 * inbox_half](int row) { return packets + 2 * row * SMALL_ROW; };
  if (FullWarp::rank() <= OUTPUT) send(Connection::header(other_end, round, field), Packet::of(value, round));
  if (sends) rows.pack(place, round);
  if (!rows.hear(
          connection,
          [&](Field field) { return Connection::header(const_cast<volatile Address&>(item.own_end), round, field); },
          place, round))
    return;
  if (leads) admit(), connection.word()[0] = bit_cast<u64>(P2pWord{0, 0, 0, round});
  if (!sends) rows.unpack();
}

// The same for an eager message.
template <class Admit>
TUTTI_INLINE void run_small_message(Connection connection, Admit admit) {
  Item& item = connection.item;
  const bool sends = connection.sends(), leads = FullWarp::rank() == 0;
  SmallRows rows = {item};
  const Ring ring = ring_of(connection);
  const Address own_end = item.own_end;
  const u32 packets = Ring::packets_for(rows.len);
  // Choosing between their addresses would make one load of two kinds of memory.
  const u64 bytes = item.bytes, kind = connection.transfer.kind;
  const u64 value = leads ? bytes : kind;

  P2pWord word;
  u32 position, credit;
  if (!enter_small(connection, word, [&] {
        position = connection.word()[1] >> 32, credit = peek(credit_at(own_end)).low;
        rows.load_ahead(sends);
      }))
    return;
  const u32 flag = Ring::flag(position), end = position + packets;
  // A poll reads its position from shared memory, or the addresses of all its packets would take registers.
  if (leads) item.position = position, item.round = word.round;
  warp_sync();
  auto at = [&](u32 packet) { return ring.at(const_cast<volatile u32&>(item.position) + packet); };
  auto place = [&](int row) { return at(Ring::HEADER + row * WARP_THREADS + FullWarp::rank()); };
  auto leaves_unread = [&](u32 most) {
    bool has_come = warp_all(wait_until(
        connection.caller(), [&] { return unread(own_end, end) <= most ? NOBODY : connection.transfer.peer; }));
    if (!has_come && leads) abandon(connection);
    return has_come;
  };
  if (sends) {
    if (warp_any(end - credit > 1u << ring.bits) && !leaves_unread(1u << ring.bits)) return;
    if (FullWarp::rank() < Ring::HEADER) send(ring.at(position + FullWarp::rank()), Packet::of(value, flag));
    rows.pack(place, flag);
    if (connection.transfer.is_synchronous && !leaves_unread(0)) return;
  } else if (!rows.hear(
                 connection, [&](Field field) { return at(field); }, place, flag)) {
    return;
  }
  if (leads) {
    admit();
    const u32 next = item.position + Ring::packets_for(item.len);
    if (!sends) send(credit_at(item.other_end), Packet::of(next, 0));
    connection.word()[1] = u64(next) << 32, connection.word()[0] = bit_cast<u64>(P2pWord{0, 0, 0, item.round});
  }
  if (!sends) rows.unpack();
}

}  // namespace tutti
