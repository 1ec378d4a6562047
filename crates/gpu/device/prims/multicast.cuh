// The policies of a reduction that goes through a switch. An `alias_fence` must lie between their accesses and others.
#pragma once
#include "arch/nvswitch.cuh"
#include "prims/reduce.cuh"

namespace tutti {

// The load policy of one source, which is the result of the switch. That has room for whole vectors.
template <DType TYPE, Op OP>
struct LoadFromSwitch {
  Address start;
  bool is_misaligned;

  TUTTI_INLINE int sources() const { return 1; }
  TUTTI_INLINE bool is_ragged(int left) const { return is_misaligned || is_partial(left); }
  TUTTI_INLINE Vector load_ragged(int, u64 at, int) const { return Switch<TYPE, OP>::load_vector(start + at); }
  template <class Body>
  TUTTI_INLINE void with_load(int, u64 at, Body body) const {
    body([&](u64 offset) { return Switch<TYPE, OP>::load_vector(start + at + offset); });
  }
};

// The store policy of all ranks at once, for whole, aligned vectors.
struct StoreToSwitch {
  Address start;

  TUTTI_INLINE void store(u64 at, Vector result) const { store_in_switch(start + at, result); }
  TUTTI_INLINE void store_ragged(u64 at, Vector result, int) const { store(at, result); }
};

}  // namespace tutti
