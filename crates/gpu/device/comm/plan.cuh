// Mirrors of the planning crate's types, which document the fields.
#pragma once
#include "prims/span.cuh"

namespace tutti {

struct Ranks {
  u8 first, end;

  TUTTI_INLINE int count() const { return end - first; }
  TUTTI_INLINE bool has(int rank) const { return first <= rank && rank < end; }
  TUTTI_INLINE bool has_other_than(int rank) const { return count() > has(rank); }
};

struct Slot {
  int rank, index;
};

enum class Division : u8 { Even, Uneven, SkipsSource };

struct Plan {
  Spans send_spans, receive_spans;
  Ranks sends_to, receives_from, sources, destinations;
  bool reads_peers, writes_peers, sends_alike, concatenates, widens;
  Division division;
  bool pushes;
  u8 slots;

  TUTTI_INLINE bool stages_once() const { return sends_alike && !pushes; }
  TUTTI_INLINE Slot input_slot(int from, int to) const {
    if (pushes) return {to, from - (from > to)};
    return sends_alike ? Slot{from, 0} : Slot{to, from};
  }
  TUTTI_INLINE Slot result_slot(int owner, int to) const {
    if (pushes) return {to, (reads_peers ? slots / 2 : 0) + owner - (owner > to)};
    return {owner, slots > 1 ? owner : 0};
  }

  TUTTI_INLINE Span span_of(const Spans& spans, int owner) const {
    const bool skips = division == Division::SkipsSource;
    return skips && owner == sources.first ? Span{} : spans.of(owner - (skips && owner > sources.first));
  }
  TUTTI_INLINE Span receive_span(int owner) const { return span_of(receive_spans, owner); }
  TUTTI_INLINE Span send_span(int owner, const u64* ends) const {
    if (division != Division::Uneven) return span_of(send_spans, owner);
    u64 start = owner ? ends[owner - 1] : 0;
    return {start, ends[owner] - start};
  }
  TUTTI_INLINE Span own_span(int me, const u64* ends) const { return sources.count() ? send_span(me, ends) : Span{}; }
};

enum class Protocol : u8 { Inline, Staged, Direct };

struct Schedule {
  Plan plan, direct;
  u64 chunk;
  u32 rounds;
  u16 channels;
  u8 me;
  Protocol protocol;

  // A span of the output of a plan that widens has chunks of twice the size.
  TUTTI_INLINE Span chunk_of(Span span, u32 channel, u32 turn, bool doubled = false) const {
    return span.part((u64(turn) * channels + channel) * chunk << doubled, chunk << doubled);
  }
};

struct P2pTuning {
  u32 channels, slot, least_share, inline_up_to, inline_room;

  TUTTI_INLINE u32 channels_for(u64 bytes) const {
    if (bytes <= inline_up_to) return max((u32(bytes) + inline_room - 1) / inline_room, 1u);
    return bytes >> 31 ? channels : min((u32(bytes) + least_share - 1) / least_share, channels);
  }
};

struct EagerRings {
  u32 limit, channels;

  TUTTI_INLINE u32 channels_for(u32 bytes) const { return min(max((bytes + 1023) / 1024, 1u), channels); }
};

// One of `channels` shares of a transfer. Dividing 64 bits would be a good part of a small one's time.
TUTTI_INLINE Span share_of(u64 bytes, u32 channel, u32 channels) {
  u64 share = bytes >> 31 ? (bytes + channels - 1) / channels : (u32(bytes) + channels - 1) / channels;
  share = (share + 127) / 128 * 128;
  return Span{0, bytes}.part(channel * share, share);
}

enum class P2pProtocol : u8 { Inline, Staged, Late, Direct, Eager };

}  // namespace tutti
