// All that is particular to AMD's CDNA GPUs. Their warp is a wave of 64 threads, which run in lockstep: no thread may
// wait for anything that another of its wave has yet to do.
#pragma once
#define memcpy __builtin_memcpy
#include "arch/types.cuh"

// The compiler is told to read arguments where they lie.
#define __grid_constant__
// Its second figure is the waves on each of a compute unit's four SIMDs. With all the blocks, registers would spill.
#define TUTTI_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, (blocks) * threads / 512)

namespace tutti {

constexpr int WARP_THREADS = 64;
constexpr bool HAS_ADDRESS_TABLES = true;

// CUDA has these for every pair of integer types.
template <class A, class B>
TUTTI_INLINE constexpr auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
TUTTI_INLINE constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

// The compiler can no longer tell what the value is, or how it was made.
template <class T>
TUTTI_INLINE void hide(T& value) {
  asm volatile("" : "+v"(value));
}

TUTTI_INLINE void warp_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
TUTTI_INLINE u64 warp_ballot(bool own) { return __builtin_amdgcn_ballot_w64(own); }
TUTTI_INLINE bool warp_any(bool own) { return warp_ballot(own) != 0; }
TUTTI_INLINE bool warp_all(bool own) { return !warp_any(!own); }
TUTTI_INLINE u32 warp_exchange(u32 own, int bits) {
  return __builtin_amdgcn_ds_bpermute(sizeof(u32) * (threadIdx.x % WARP_THREADS ^ bits), own);
}
TUTTI_INLINE int warp_max(int own) {
#pragma unroll
  for (int gap = 1; gap < WARP_THREADS; gap *= 2) own = max(own, int(warp_exchange(own, gap)));
  return own;
}
TUTTI_INLINE u64 warp_first(u64 own) {
  return u64(__builtin_amdgcn_readfirstlane(own >> 32)) << 32 | u32(__builtin_amdgcn_readfirstlane(own));
}

// What leads only out of a loop would run once the whole wave has left it.
TUTTI_INLINE void keep_within_loop(u32& decides_exit) { hide(decides_exit); }
TUTTI_INLINE void reconverge() { __builtin_amdgcn_sched_barrier(0); }

template <class... Before, class T>
TUTTI_INLINE const T& argument_after(const T&) {
  static_assert(((alignof(Before) == alignof(T)) && ...));
  return *(const T*)((const char*)__builtin_amdgcn_kernarg_segment_ptr() + (0 + ... + sizeof(Before)));
}

using Words = u32 __attribute__((vector_size(sizeof(Vector))));
template <class T>
using InGlobal = __attribute__((address_space(1))) T*;

TUTTI_INLINE Vector load(Address at, CachePolicy policy) {
  const auto from = InGlobal<Words>(at);
  return bit_cast<Vector, Words>(policy == CachePolicy::Never ? __builtin_nontemporal_load(from) : *from);
}

TUTTI_INLINE void store(Address at, Vector v, CachePolicy policy) {
  if (policy == CachePolicy::Never) __builtin_nontemporal_store(bit_cast<Words>(v), InGlobal<Words>(at));
  else *InGlobal<Words>(at) = bit_cast<Words>(v);
}

TUTTI_INLINE u64 load_constant(Address at) { return *(__attribute__((address_space(4))) const u64*)at; }

TUTTI_INLINE void discard_line(Address) {}

TUTTI_INLINE void store_relaxed(Address at, u64 low, u64 high) {
  __hip_atomic_store(InGlobal<u64>(at), low, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
  __hip_atomic_store(InGlobal<u64>(at) + 1, high, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

TUTTI_INLINE void load_relaxed(Address at, u64& low, u64& high) {
  low = __hip_atomic_load(InGlobal<u64>(at), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
  high = __hip_atomic_load(InGlobal<u64>(at) + 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// The word may lie in host memory, and PCIe has no atomic or.
TUTTI_INLINE u64 fetch_or(volatile u64& word, u64 bits) {
  for (u64 found = word, seen;; found = seen)
    if ((seen = atomicCAS(const_cast<u64*>(&word), found, found | bits)) == found) return found;
}

// A block's barrier does not wait for its stores, and a fence waits only for those of its own wave.
TUTTI_INLINE void finish_stores() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

// An MI300 has several L2 caches and scratch is in none, so these always reach the whole system. A release writes L2
// back, and an acquire invalidates.
TUTTI_INLINE void fence(MemoryScope) { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }
TUTTI_INLINE void acquire(MemoryScope) { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
TUTTI_INLINE void release(MemoryScope) { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
TUTTI_INLINE void total_fence(MemoryScope) { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
TUTTI_INLINE void alias_fence() { total_fence(MemoryScope::System); }

TUTTI_INLINE u64 nanoseconds() {
#ifdef __gfx90a__
  constexpr u64 TICK = 40;
#else
  constexpr u64 TICK = 10;
#endif
  return TICK * __builtin_amdgcn_s_memrealtime();
}

// A kernel starts only when the one ahead of it has ended.
TUTTI_INLINE void wait_for_stream() {}
TUTTI_INLINE void admit_next_kernel() {}

TUTTI_INLINE void sleep_nanoseconds(u32 time) {
  // Its unit is 64 cycles.
#pragma unroll 1
  for (u32 slept = 0; slept < time; slept += 64) __builtin_amdgcn_s_sleep(2);
}

TUTTI_INLINE float sum_of(float a, float b) { return a + b; }
TUTTI_INLINE float product_of(float a, float b) { return a * b; }
// When neither is less, joining their bits lets -0 beat +0, and a NaN beat anything.
TUTTI_INLINE float least_of(float a, float b) {
  return a < b ? a : b < a ? b : bit_cast<float>(bit_cast<u32>(a) | bit_cast<u32>(b));
}

TUTTI_INLINE float from_f16(u16 bits) { return bit_cast<_Float16>(bits); }

TUTTI_INLINE u32 to_f16_pair(float low, float high) {
  // One instruction could multiply and convert, and so round once where the CPU rounds twice.
  hide(low), hide(high);
  return bit_cast<u16>(_Float16(low)) | u32(bit_cast<u16>(_Float16(high))) << 16;
}

TUTTI_INLINE u32 to_bf16_pair(float low, float high) {
  auto round = [](float wide) {
    const u32 bits = bit_cast<u32>(wide);
    return wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

}  // namespace tutti
