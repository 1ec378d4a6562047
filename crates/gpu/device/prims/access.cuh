// How a thread reaches memory: in whole vectors where it can, and never beyond its range.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

// A rank's part of a window. With a stride of 0, `start` is that of a table with each part's address.
TUTTI_INLINE Address part_of(Address start, u64 stride, int rank) {
  return HAS_ADDRESS_TABLES && !stride ? load_constant(start + rank * sizeof(Address)) : start + rank * stride;
}

// A place in global memory, and how the cache should treat it.
struct Cursor {
  Address at;
  CachePolicy policy;

  TUTTI_INLINE Cursor operator+(u64 offset) const { return {at + offset, policy}; }
  // Passes `body` a function that loads the vector at an offset. Its loads then share one choice of instruction.
  template <class Body>
  TUTTI_INLINE void with_load(Body body) const {
    const Address start = at;
    if (policy == CachePolicy::Never) body([=](u64 offset) { return load(start + offset, CachePolicy::Never); });
    else body([=](u64 offset) { return load(start + offset, CachePolicy::Soon); });
  }
  TUTTI_INLINE void store(Vector v) const { tutti::store(at, v, policy); }
};

// A place in any of the thread's kinds of memory.
struct Pointer {
  Address at;

  TUTTI_INLINE Pointer operator+(u64 offset) const { return {at + offset}; }
  template <class Body>
  TUTTI_INLINE void with_load(Body body) const {
    body([start = at](u64 offset) { return global<Vector>(start + offset); });
  }
  TUTTI_INLINE void store(Vector v) const { global<Vector>(at) = v; }
};

template <class Unit>
TUTTI_INLINE Vector load_units(Address at, int bytes) {
  Vector v = {};
#pragma unroll
  for (int i = 0; i < sizeof(Vector); i += sizeof(Unit))
    if (i < bytes) v.word[i / 4] |= u32(global<Unit>(at + i)) << (i % 4 * 8);
  return v;
}

template <class Unit>
TUTTI_INLINE void store_units(Address at, Vector v, int bytes) {
#pragma unroll
  for (int i = 0; i < sizeof(Vector); i += sizeof(Unit))
    if (i < bytes) global<Unit>(at + i) = Unit(v.word[i / 4] >> (i % 4 * 8));
}

// Loads up to a vector, in the widest units that fit.
TUTTI_INLINE Vector load_ragged(Address at, int bytes) {
  u32 misfit = u32(at) | bytes;
  return misfit % 4 == 0   ? load_units<u32>(at, bytes)
         : misfit % 2 == 0 ? load_units<u16>(at, bytes)
                           : load_units<u8>(at, bytes);
}

TUTTI_INLINE void store_ragged(Address at, Vector v, int bytes) {
  u32 misfit = u32(at) | bytes;
  if (misfit % 4 == 0) store_units<u32>(at, v, bytes);
  else if (misfit % 2 == 0) store_units<u16>(at, v, bytes);
  else store_units<u8>(at, v, bytes);
}

}  // namespace tutti
