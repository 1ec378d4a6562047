// Moving bytes: the copy and the fold that carry every plan. They work at any alignment, and never touch a byte
// outside their ranges.
#pragma once
#include "reduce.cuh"

namespace tutti {

constexpr int WARP_THREADS = 32;
// The vectors that a thread loads before it uses the first.
constexpr int IN_FLIGHT = 8;

// The threads that share a piece of work.
struct Warp {
  static constexpr int SIZE = WARP_THREADS;
  TUTTI_INLINE static int thread() { return threadIdx.x % SIZE; }
};

struct Block {
  static constexpr int SIZE = THREADS;
  TUTTI_INLINE static int thread() { return threadIdx.x; }
};

// A place in memory, and how the cache should treat it.
struct Cursor {
  Address at;
  Reuse reuse;
};

template <class Unit>
TUTTI_INLINE Vector load_units(Address at, int bytes) {
  Vector v = {};
#pragma unroll
  for (int i = 0; i < sizeof(Vector); i += sizeof(Unit))
    if (i < bytes) v.word[i / 4] |= u32(*reinterpret_cast<const Unit*>(at + i)) << (i % 4 * 8);
  return v;
}

template <class Unit>
TUTTI_INLINE void store_units(Address at, Vector v, int bytes) {
#pragma unroll
  for (int i = 0; i < sizeof(Vector); i += sizeof(Unit))
    if (i < bytes) *reinterpret_cast<Unit*>(at + i) = Unit(v.word[i / 4] >> (i % 4 * 8));
}

// Loads up to a vector, in the widest units that fit.
TUTTI_OUTLINE Vector load_ragged(Address at, int bytes) {
  u32 misfit = u32(at) | bytes;
  return misfit % 4 == 0 ? load_units<u32>(at, bytes) : misfit % 2 == 0 ? load_units<u16>(at, bytes) : load_units<u8>(at, bytes);
}

TUTTI_OUTLINE void store_ragged(Address at, Vector v, int bytes) {
  u32 misfit = u32(at) | bytes;
  if (misfit % 4 == 0) store_units<u32>(at, v, bytes);
  else if (misfit % 2 == 0) store_units<u16>(at, v, bytes);
  else store_units<u8>(at, v, bytes);
}

template <class Scope>
constexpr u32 COPY_TILE = Scope::SIZE * IN_FLIGHT * sizeof(Vector);

// Copies at most COPY_TILE bytes.
template <class Scope>
TUTTI_INLINE void copy_tile(Cursor from, Cursor to, u32 bytes) {
  constexpr u32 ROW = Scope::SIZE * sizeof(Vector);
  u32 mine = Scope::thread() * sizeof(Vector);
  u32 whole = (from.at | to.at) % sizeof(Vector) ? 0 : bytes / sizeof(Vector) * sizeof(Vector);
  Vector v[IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (mine + i * ROW < whole) v[i] = load(from.at + mine + i * ROW, from.reuse);
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i)
    if (mine + i * ROW < whole) store(to.at + mine + i * ROW, v[i], to.reuse);
#pragma unroll 1
  for (u32 at = whole + mine; at < bytes; at += ROW) {
    int part = min(bytes - at, u32(sizeof(Vector)));
    store_ragged(to.at + at, load_ragged(from.at + at, part), part);
  }
}

// With few sources, a thread takes several vectors from each.
constexpr int FOLD_ROWS = IN_FLIGHT / BATCH;

// The ends of a move, which the threads that make it share.
struct Move {
  Cursor source[MAX_RANKS], destination[MAX_RANKS];
};

// Makes this scope's share of a move: of every `parts` tiles, the one numbered `part`. A thread reads a place
// before it writes that place, so a destination may be a source.
template <class Scope>
TUTTI_INLINE void fold(const Move& move, int sources, int destinations, u64 bytes, Arithmetic how, u32 part, u32 parts) {
  constexpr u32 ROW = Scope::SIZE * sizeof(Vector), TILE = ROW * FOLD_ROWS;
  u32 misfit = 0;
#pragma unroll BATCH
  for (int i = 0; i < max(sources, destinations); ++i)
    misfit |= (i < sources ? move.source[i].at : 0) | (i < destinations ? move.destination[i].at : 0);
  Vector waiting[MANY_BATCHES ? 4 : 1][4];

#pragma unroll 1
  for (u64 at = u64(part) * TILE + Scope::thread() * sizeof(Vector); at < bytes; at += u64(parts) * TILE) {
    int left = min(bytes - at, u64(TILE));
    // Either all of this thread's vectors in the tile are aligned and whole, or it takes the slow way for each.
    bool ragged = misfit % sizeof(Vector) || (left - 1) % ROW < sizeof(Vector) - 1;
    Climb climb = {0, sources, waiting};
#pragma unroll 1
    for (;; climb.first += BATCH) {
      Vector v[IN_FLIGHT];
      auto load_all = [&](auto load_one) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          int source = climb.first + i % BATCH, offset = i / BATCH * ROW;
          v[i] = source < sources && offset < left ? load_one(move.source[source], offset) : how.filler();
        }
      };
      if (ragged) load_all([&](Cursor from, int offset) { return load_ragged(from.at + at + offset, min(left - offset, 16)); });
      else load_all([&](Cursor from, int offset) { return load(from.at + at + offset, from.reuse); });

      // The rows take turns at the front of `v`, so that the code for all types stands only once.
#pragma unroll 1
      for (int offset = 0; offset < (FOLD_ROWS == 1 ? 1 : left); offset += ROW) {
        Vector result = reduce(v, climb, how);
#pragma unroll 1
        for (int i = 0; i < destinations && climb.is_last(); ++i) {
          Cursor to = move.destination[i];
          if (ragged) store_ragged(to.at + at + offset, result, min(left - offset, 16));
          else store(to.at + at + offset, result, to.reuse);
        }
#pragma unroll
        for (int i = BATCH; i < IN_FLIGHT; ++i) v[i - BATCH] = v[i];
      }
      if (climb.is_last()) break;
    }
  }
}

}  // namespace tutti
