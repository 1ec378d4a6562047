// Eager messages, whose sends do not wait for their receives. It follows the planning crate's rings.rs.
//
// Positions count a ring's packets. A message's packets all carry its first position as their flag, and every slot is
// written in every lap, so no stale one passes for new. A receiver gives credit after its loads have returned.
#pragma once
#include "comm/connection.cuh"

namespace tutti {

// One channel's ring, as either end of a connection sees it.
struct Ring {
  static constexpr u32 HEADER = 2, NEVER_ZERO = 1u << 31;
  Address start;
  // It has two to the power of this many packets.
  u32 bits;

  TUTTI_INLINE static u32 packets_for(u32 bytes) { return HEADER + (bytes + 7) / 8; }
  TUTTI_INLINE static u32 flag(u32 position) { return position | NEVER_ZERO; }
  TUTTI_INLINE Address at(u32 position) const { return start + (position & ((1u << bits) - 1)) * sizeof(Packet); }
};

TUTTI_INLINE Ring ring_of(Connection connection) {
  const Comm& comm = connection.comm;
  auto [from, to] = connection.ranks();
  const u32 channel = connection.item.channel, whole = __ffs(comm.eager.limit) - 4, level = 31 - __clz(channel);
  const u32 bits = channel ? whole - level : whole + 1,
            first = channel ? ((level + 1) << whole) + (channel << bits) : 0;
  return {comm.scratch_of(to) + comm.rings_at + ((from - (from > to)) * comm.ring_packets + first) * sizeof(Packet),
          bits};
}

// How far the receiver has read. It lies at the sender's end.
TUTTI_INLINE Address credit_at(Address end) { return Connection::header(end, 1, SCALAR); }
TUTTI_INLINE u32 unread(Address own_end, u32 position) { return position - u32(peek(credit_at(own_end)).low); }

TUTTI_INLINE void give_credit(Connection connection, u32 packets) {
  send(credit_at(connection.item.other_end), Packet::of(connection.item.position += packets, 0));
}

// Writes the signature of a message with so many packets, if the ring has room for them all.
TUTTI_INLINE bool send_signature(Connection connection, Ring ring, u32 packets, bool pauses) {
  Item& item = connection.item;
  if (unread(item.own_end, item.position + packets) > 1u << ring.bits) return idle(connection, pauses), false;
  end_wait(connection);
  send(ring.at(item.position + COUNT), Packet::of(item.bytes, Ring::flag(item.position)));
  send(ring.at(item.position + KIND), Packet::of(connection.transfer.kind, Ring::flag(item.position)));
  item.position += packets;
  return true;
}

// Polls for the next message's signature, and returns whether it has come and is the one expected.
TUTTI_INLINE bool hear_signature(Connection connection, Ring ring, bool pauses) {
  const u32 position = connection.item.position;
  Packet count = peek(ring.at(position + COUNT)), kind = peek(ring.at(position + KIND));
  if (!(count.is_of(Ring::flag(position)) & kind.is_of(Ring::flag(position)))) return idle(connection, pauses), false;
  return agrees(connection, count, kind);
}

// An eager message's one copy. A synchronous send then waits for its credit, in a second step.
TUTTI_INLINE CopyRequest step_eagerly(Connection connection, bool pauses, bool& has_stepped) {
  Item& item = connection.item;
  const Ring ring = ring_of(connection);
  const u32 flag = Ring::flag(item.position);
  const Cursor own = {item.data, connection.transfer.policy}, packets = {ring.start, CachePolicy::Soon};
  item.is_last = true;
  if (!connection.sends()) {
    if (!(has_stepped = hear_signature(connection, ring, pauses))) return {};
    end_wait(connection);
    return {{packets, own, item.len}, flag, item.transfer, CopyRequest::Unpack, u8(ring.bits)};
  }
  if (item.signals) {
    has_stepped = !unread(item.own_end, item.position);
    if (has_stepped) end_wait(connection);
    else idle(connection, pauses);
    return {};
  }
  if (!(has_stepped = send_signature(connection, ring, Ring::packets_for(item.len), pauses))) return {};
  ring_doorbell(connection);
  item.is_last = !connection.transfer.is_synchronous;
  return {{own, packets, item.len}, flag, item.transfer, CopyRequest::Pack, u8(ring.bits)};
}

// Where the packet for the bytes `at` an offset of a copy request lies.
TUTTI_INLINE Address packet_at(const CopyRequest& copy_request, Address packets, u32 at) {
  if (!copy_request.ring_bits) return packets + 2 * at;
  return Ring{packets, copy_request.ring_bits}.at(copy_request.round + Ring::HEADER + at / 8);
}

}  // namespace tutti
