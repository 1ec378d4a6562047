// Mirrors of the planning crate's types, which document the fields.
#pragma once
#include "ptx.cuh"

namespace tutti {

struct Ranks {
  u8 first, end;

  TUTTI_INLINE int count() const { return end - first; }
  TUTTI_INLINE bool has(int rank) const { return first <= rank && rank < end; }
  TUTTI_INLINE bool has_other_than(int rank) const { return count() > has(rank); }
};

struct Span {
  u64 start, len;

  TUTTI_INLINE Span part(u64 offset, u64 most) const {
    offset = min(offset, len);
    return {start + offset, min(most, len - offset)};
  }
};

struct Spans {
  u64 stride, len, total;

  TUTTI_INLINE Span of(int owner) const { return Span{0, total}.part(owner * stride, len); }
};

struct Plan {
  Spans gives, takes;
  Ranks gives_to, takes_from, sources, destinations;
  bool reads_peers, writes_peers, gives_alike, concatenates;

  TUTTI_INLINE Span own_span(int me) const { return sources.count() ? gives.of(me) : Span{}; }
  TUTTI_INLINE bool has_slots() const { return reads_peers && !gives_alike; }
};

enum class Protocol : u8 { Inline, Staged, Direct };

struct Schedule {
  Plan plan, direct;
  u64 chunk;
  u32 rounds;
  u16 lanes;
  u8 me;
  Protocol protocol;

  TUTTI_INLINE Span chunk_of(Span span, u32 lane, u32 turn) const {
    return span.part((u64(turn) * lanes + lane) * chunk, chunk);
  }
};

}  // namespace tutti
