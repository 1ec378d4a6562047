// The one kind of packet, in which flags, headers and small messages travel.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

// Eight bytes of data that announce their own arrival. Each 64-bit half is written and read whole, and holds the
// number of its round above four bytes of data.
struct alignas(16) Packet {
  u64 low, high;

  TUTTI_INLINE static Packet of(u64 data, u32 round) {
    return {u64(round) << 32 | u32(data), u64(round) << 32 | data >> 32};
  }
  TUTTI_INLINE bool is_of(u32 round) const { return u32(low >> 32) == round && u32(high >> 32) == round; }
  TUTTI_INLINE u64 data() const { return high << 32 | u32(low); }
};

TUTTI_INLINE void send(Address at, Packet packet) { store_relaxed(at, packet.low, packet.high); }

TUTTI_INLINE Packet peek(Address at) {
  Packet packet;
  load_relaxed(at, packet.low, packet.high);
  return packet;
}

}  // namespace tutti
