// All that is particular to NVIDIA's GPUs: the warp's width, and every instruction that plain C++ cannot spell.
#pragma once
#include "arch/types.cuh"

// For a kernel of which a multiprocessor should hold so many blocks.
#define TUTTI_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace tutti {

constexpr int WARP_THREADS = 32;
// Whether the parts of a window may lie apart: see `part_of`.
constexpr bool HAS_ADDRESS_TABLES = false;

// All threads of a warp call these.
TUTTI_INLINE void warp_sync() { __syncwarp(); }
TUTTI_INLINE bool warp_any(bool own) { return __any_sync(~0u, own); }
TUTTI_INLINE bool warp_all(bool own) { return __all_sync(~0u, own); }
TUTTI_INLINE int warp_max(int own) { return __reduce_max_sync(~0u, own); }
// A bit for each thread that says yes.
TUTTI_INLINE u64 warp_ballot(bool own) { return __ballot_sync(~0u, own); }
// The value of the thread whose number differs in these bits.
TUTTI_INLINE u32 warp_exchange(u32 own, int bits) { return __shfl_xor_sync(~0u, own, bits); }
TUTTI_INLINE u64 warp_first(u64 own) { return __shfl_sync(~0u, own, 0); }

// For GPUs whose warps run in lockstep. The first takes the value that may end a loop, and keeps all that came before it
// within the loop. The second marks the end of a wait, which the warp's threads pass together.
TUTTI_INLINE void keep_within_loop(u32&) {}
TUTTI_INLINE void reconverge() {}

// A kernel's argument, after those of the types `Before`, where a compiler might give each thread a copy of it.
template <class... Before, class T>
TUTTI_INLINE const T& argument_after(const T& argument) {
  return argument;
}

TUTTI_INLINE Vector load(Address at, CachePolicy policy) {
  Vector v;
  if (policy == CachePolicy::Never)
    asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(at)
                 : "memory");
  else
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                 : "l"(at)
                 : "memory");
  return v;
}

TUTTI_INLINE void store(Address at, Vector v, CachePolicy policy) {
  if (policy == CachePolicy::Never)
    asm volatile("st.global.cs.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]),
                 "r"(v.word[3]), "l"(at)
                 : "memory");
  else
    asm volatile("st.global.v4.u32 [%4], {%0,%1,%2,%3};" ::"r"(v.word[0]), "r"(v.word[1]), "r"(v.word[2]),
                 "r"(v.word[3]), "l"(at)
                 : "memory");
}

// Of memory that no kernel writes.
TUTTI_INLINE u64 load_constant(Address at) { return global<u64>(at); }

// Forgets a line, which counts as writing unknown bytes to it.
TUTTI_INLINE void discard_line(Address at) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(at) : "memory"); }

// Accesses that other GPUs may race with. Each half is written and read whole.
TUTTI_INLINE void store_relaxed(Address at, u64 low, u64 high) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%2], {%0,%1};" ::"l"(low), "l"(high), "l"(at) : "memory");
}

TUTTI_INLINE void load_relaxed(Address at, u64& low, u64& high) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0,%1}, [%2];" : "=l"(low), "=l"(high) : "l"(at) : "memory");
}

// An atomic for this GPU's blocks.
TUTTI_INLINE u64 fetch_or(volatile u64& word, u64 bits) { return atomicOr(const_cast<u64*>(&word), bits); }

// Comes before a block's barrier, after which another warp releases this thread's stores.
TUTTI_INLINE void finish_stores() {}

TUTTI_INLINE void fence(MemoryScope reach) {
  if (reach == MemoryScope::Gpu) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  else asm volatile("fence.acq_rel.sys;" ::: "memory");
}

// Orders earlier loads before later accesses. From sm_90 that need not wait for this block's stores.
TUTTI_INLINE void acquire(MemoryScope reach) {
#if __CUDA_ARCH__ >= 900
  if (reach == MemoryScope::Gpu) asm volatile("fence.acquire.gpu;" ::: "memory");
  else asm volatile("fence.acquire.sys;" ::: "memory");
#else
  fence(reach);
#endif
}

// Orders earlier accesses before later stores. From sm_90 that need not empty the L1 cache.
TUTTI_INLINE void release(MemoryScope reach) {
#if __CUDA_ARCH__ >= 900
  if (reach == MemoryScope::Gpu) asm volatile("fence.release.gpu;" ::: "memory");
  else asm volatile("fence.release.sys;" ::: "memory");
#else
  fence(reach);
#endif
}

// Of two threads that each store, fence and load the other's word, at least one sees the other's store.
TUTTI_INLINE void total_fence(MemoryScope reach) {
  if (reach == MemoryScope::Gpu) asm volatile("fence.sc.gpu;" ::: "memory");
  else asm volatile("fence.sc.sys;" ::: "memory");
}

// Orders accesses through one address of some memory against those through another.
TUTTI_INLINE void alias_fence() { asm volatile("fence.proxy.alias;" ::: "memory"); }

TUTTI_INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A kernel may be started before the one ahead of it in the stream has ended. It touches no memory before this.
TUTTI_INLINE void wait_for_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start, up to its own wait.
TUTTI_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

TUTTI_INLINE void sleep_nanoseconds(u32 time) { __nanosleep(time); }

// A user's compiler may be set to flush subnormals, which these instructions do not.
TUTTI_INLINE float sum_of(float a, float b) {
  float sum;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}

TUTTI_INLINE float product_of(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

// A NaN wins, and -0 is below +0.
TUTTI_INLINE float least_of(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

TUTTI_INLINE float from_f16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

// These round to nearest even.
TUTTI_INLINE u32 to_f16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TUTTI_INLINE u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if __CUDA_ARCH__ >= 890
#define TUTTI_CONVERTS_FP8

TUTTI_INLINE u32 e4m3_to_f16_pair(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// It saturates.
template <bool IS_E4M3>
TUTTI_INLINE u32 to_fp8_pair(float low, float high) {
  u16 pair;
  if (IS_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

}  // namespace tutti
